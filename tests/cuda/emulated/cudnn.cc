// In place of drivers/cuda/kernels/support/cudnn.cc, which only a GPU can run. It checks the
// layouts that cuDNN would be given, and has the driver's own kernels compute from those very
// tensors.
#include "drivers/cuda/kernels/support/cudnn.h"

#include <deque>
#include <utility>

#include "drivers/cuda/kernels/kernels.h"

namespace tenon::cuda {
namespace {

// Set for the one call that such a kernel then makes here.
thread_local bool refuse_next = false;

class Descriptors {
 public:
  const TenonTensor* operator()(const Tensor& given) {
    if (!given) return nullptr;
    if (!given.IsAligned(16)) throw Error(TENON_INVALID, "cuDNN was given a misaligned tensor");
    auto& [tensor, buffer, described] = kept_.emplace_back(given);
    buffer.address = tensor.data;
    described = {sizeof(TenonTensor),  &buffer, tensor.dtype, tensor.rank(), tensor.shape.data(),
                 tensor.strides.data()};
    return &described;
  }

 private:
  struct Kept {
    Tensor tensor;
    TenonBuffer buffer;
    TenonTensor described;
  };
  std::deque<Kept> kept_;
};

}  // namespace

bool ConvolveOnDnn(Call& call, const ConvolutionPass& pass) {
  if (std::exchange(refuse_next, false) || pass.x.dtype == TENON_FLOAT64) return false;
  const Dims last = pass.x.rank() == 4 ? Dims{0, 2, 3, 1} : Dims{0, 2, 3, 4, 1};
  const auto all_in = [&](const Dims& order) {
    const auto dense = [&](const Tensor& each) {
      return each.strides == DenseStrides(each.shape, order);
    };
    return dense(pass.x) && dense(pass.w) && dense(pass.y);
  };
  if (pass.x.rank() < 4 || !(all_in({}) || all_in(last))) {
    throw Error(TENON_INVALID, "cuDNN was given tensors in different orders");
  }
  Descriptors of;
  TenonConvolution args{
      sizeof(args), of(pass.y),         of(pass.x),          of(pass.w),
      nullptr,      pass.stride.data(), pass.padding.data(), pass.dilation.data()};
  args.grad_in = pass.result == pass.kX ? args.in : nullptr;
  args.grad_weight = pass.result == pass.kW ? args.weight : nullptr;
  refuse_next = true;
  return pass.result == pass.kY ? Convolution(call, args) : ConvolutionBackward(call, args);
}

bool AttendOnDnn(Call& call, const AttentionPass& pass) {
  if (std::exchange(refuse_next, false)) return false;
  Descriptors describe;
  const auto of = [&](const Tensor& each) {
    if (each && (!IsHalf(each.dtype) || each.strides[3] != 1 ||
                 (each.strides[0] | each.strides[1] | each.strides[2]) % 8 != 0)) {
      throw Error(TENON_INVALID, "cuDNN was given rows that are not dense and aligned");
    }
    return describe(each);
  };
  Tensor stats = pass.logsumexp;
  if (stats.dtype != TENON_FLOAT32 || stats.strides != DenseStrides(stats.shape)) {
    throw Error(TENON_INVALID, "cuDNN was given statistics that are not dense float32");
  }
  stats.shape.pop_back();
  stats.strides.pop_back();
  const TenonAttention args{sizeof(args),       of(pass.out),        of(pass.query),
                            of(pass.key),       of(pass.value),      nullptr,
                            describe(stats),    pass.scale,          pass.causal,
                            of(pass.grad_out),  of(pass.grad_query), of(pass.grad_key),
                            of(pass.grad_value)};
  refuse_next = true;
  pass.grad_out ? AttentionBackward(call, args) : Attention(call, args);
  call.CopyBack();
  return true;
}

}  // namespace tenon::cuda
