#include "drivers/sim/kernels/kernels.h"

namespace tenon::sim {
namespace {

View Shaped(View view, const Shape& shape) {
  Require(!view || view.shape == shape, "A tensor's shape does not fit the kernel's others.");
  return view;
}

}  // namespace

View Kernel::In(const TenonTensor* tensor) {
  if (tensor == nullptr) return {};
  Require(0 <= tensor->rank && tensor->rank <= TENON_MAX_RANK, "A tensor has rank ", tensor->rank,
          ".");
  Require(ElementSize(tensor->dtype) > 0, "There is no dtype ", tensor->dtype, ".");
  View view = {.dtype = tensor->dtype,
               .shape = {tensor->shape, tensor->shape + tensor->rank},
               .strides = {tensor->strides, tensor->strides + tensor->rank}};
  int64_t last = 0;
  for (int dim = 0; dim < tensor->rank; ++dim) {
    Require(view.shape[dim] >= 0 && view.strides[dim] >= 0,
            "A tensor has a negative size or stride.");
    last += (view.shape[dim] - 1) * view.strides[dim];
  }
  view.data = Local(tensor->data, (view.count() > 0 ? last + 1 : 0) * ElementSize(view.dtype));
  return view;
}

View Kernel::Out(const TenonTensor* tensor) {
  View view = In(tensor);
  Require(!view || view.count() > 0, "A result has no elements.");
  for (size_t dim = 0; dim < view.shape.size(); ++dim) {
    Require(view.shape[dim] == 1 || view.strides[dim] > 0, "A result overlaps itself.");
  }
  return view;
}

View Kernel::In(const TenonTensor* tensor, const Shape& shape) { return Shaped(In(tensor), shape); }
View Kernel::Out(const TenonTensor* tensor, const Shape& shape) {
  return Shaped(Out(tensor), shape);
}

View Kernel::Constant(const TenonScalar* scalar, const Shape& shape) {
  if (scalar == nullptr) return {};
  TenonScalar& copy = *constants_.emplace_back(std::make_shared<TenonScalar>(*scalar));
  // `real` and `imaginary` lie as a complex number does.
  const size_t field =
      copy.dtype == TENON_INT64 ? offsetof(TenonScalar, integer) : offsetof(TenonScalar, real);
  return {reinterpret_cast<std::byte*>(&copy) + field, copy.dtype, shape, Shape(shape.size(), 0)};
}

View Kernel::Operand(const TenonOperand* operand, const Shape& shape) {
  if (operand == nullptr) return {};
  Require((operand->tensor == nullptr) != (operand->constant == nullptr),
          "An operand must be either a tensor or a constant.");
  return operand->tensor != nullptr ? In(operand->tensor, shape)
                                    : Constant(operand->constant, shape);
}

TenonStatus Kernel::Run(std::function<void()> body) {
  Submit(kKernel, [body = std::move(body), constants = std::move(constants_)] { body(); });
  return TENON_OK;
}

const TenonKernels kKernels = {
    .size = sizeof(TenonKernels),
    .named = kNamedKernels,
    .cast = Guard<Cast>,
    .fill = Guard<Fill>,
    .elementwise = Guard<Elementwise>,
    .reduce = Guard<Reduce>,
    .scan = Guard<Scan>,
    .matmul = Guard<Matmul>,
    .convolution = Guard<Convolution>,
    .convolution_backward = Guard<ConvolutionBackward>,
    .softmax = Guard<Softmax>,
    .softmax_backward = Guard<SoftmaxBackward>,
    .norm = Guard<Norm>,
    .norm_backward = Guard<NormBackward>,
    .attention = Guard<Attention>,
    .attention_backward = Guard<AttentionBackward>,
    .gather = Guard<Gather>,
    .scatter = Guard<Scatter>,
    .loss = Guard<Loss>,
    .loss_backward = Guard<LossBackward>,
    .optimizer_step = Guard<OptimizerStep>,
    .unscale = Guard<Unscale>,
    .random = Guard<Random>,
};

}  // namespace tenon::sim
