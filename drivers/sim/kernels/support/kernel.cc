#include "drivers/sim/kernels/support/kernel.h"

#include <utility>

namespace tenon::sim {
namespace {

View Shaped(View view, const Dims& shape) {
  Require(!view || view.shape == shape, "A tensor's shape does not fit the kernel's others.");
  return view;
}

}  // namespace

Kernel::Kernel(TenonContext* context, const TenonLaunch* launch)
    : Job(context, launch), minor_(context->settings.abi_minor) {
  Require(minor_ >= 1 || launch->flags <= TENON_LAUNCH_DETERMINISTIC,
          "A launch has a flag that ABI 1.0 lacks.");
}

View Kernel::In(const TenonTensor* tensor) {
  if (tensor == nullptr) return {};
  Require(0 <= tensor->rank && tensor->rank <= TENON_MAX_RANK, "A tensor has rank ", tensor->rank,
          ".");
  Require(ElementSize(tensor->dtype) > 0, "There is no dtype ", tensor->dtype, ".");
  Require(takes_float8_ || !drivers::IsFloat8(tensor->dtype), "This kernel is never sent float8.");
  View view = {tensor};
  for (int dim = 0; dim < view.rank(); ++dim) {
    Require(view.shape[dim] >= 0 && view.strides[dim] >= 0,
            "A tensor has a negative size or stride.");
  }
  view.data = reinterpret_cast<char*>(Local(tensor->data, view.Extent() * ElementSize(view.dtype)));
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

View Kernel::In(const TenonTensor* tensor, const Dims& shape) { return Shaped(In(tensor), shape); }
View Kernel::Out(const TenonTensor* tensor, const Dims& shape) {
  return Shaped(Out(tensor), shape);
}

View Kernel::Constant(const TenonScalar* scalar, const Dims& shape) {
  if (scalar == nullptr) return {};
  TenonScalar& copy = *constants_.emplace_back(std::make_shared<TenonScalar>(*scalar));
  // `real` and `imaginary` lie as a complex number does.
  const size_t field =
      copy.dtype == TENON_INT64 ? offsetof(TenonScalar, integer) : offsetof(TenonScalar, real);
  return {{reinterpret_cast<std::byte*>(&copy) + field, copy.dtype, shape, Dims(shape.size())}};
}

View Kernel::Operand(const TenonOperand* operand, const Dims& shape) {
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

View OneElement(const View& view) {
  Require(!view || view.count() == 1, "A tensor must have one element, and has ", view.count(),
          ".");
  return view;
}

}  // namespace tenon::sim
