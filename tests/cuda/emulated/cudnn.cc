// In place of drivers/cuda/kernels/support/cudnn.cc, which only a GPU can run. It checks the
// layouts that cuDNN would be given, and has the portable kernels compute from those very tensors.
#include "drivers/cuda/kernels/support/cudnn.h"

#include "drivers/cuda/kernels/support/portable.h"

namespace tenon::cuda {
namespace {

const TenonTensor* Aligned(Descriptors& describe, const Tensor& given) {
  if (given && !given.IsAligned(16))
    throw Error(TENON_INVALID, "cuDNN was given a misaligned tensor");
  return describe(given);
}

}  // namespace

bool ConvolveOnDnn(Call& call, const ConvolutionPass& pass) {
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
  Descriptors describe;
  const auto of = [&](const Tensor& each) { return Aligned(describe, each); };
  TenonConvolution args{sizeof(args),
                        of(pass.y),
                        of(pass.x),
                        of(pass.w),
                        nullptr,
                        pass.stride.data(),
                        pass.padding.data(),
                        pass.dilation.data(),
                        pass.x.shape[1] / pass.w.shape[1]};
  args.grad_in = pass.result == pass.kX ? args.in : nullptr;
  args.grad_weight = pass.result == pass.kW ? args.weight : nullptr;
  RunPortable(
      call,
      pass.result == pass.kY ? &TenonKernels::convolution : &TenonKernels::convolution_backward,
      args);
  return true;
}

bool AttendOnDnn(Call& call, const AttentionPass& pass) {
  Descriptors describe;
  const auto of = [&](const Tensor& each) {
    if (each && (!IsHalf(each.dtype) || each.strides[3] != 1 ||
                 (each.strides[0] | each.strides[1] | each.strides[2]) % 8 != 0)) {
      throw Error(TENON_INVALID, "cuDNN was given rows that are not dense and aligned");
    }
    return Aligned(describe, each);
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
  RunPortable(call, pass.grad_out ? &TenonKernels::attention_backward : &TenonKernels::attention,
              args);
  return true;
}

}  // namespace tenon::cuda
