// softmax, log_softmax and their gradients.
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/_log_softmax_backward_data_meta_dispatch.h>
#include <ATen/ops/_log_softmax_meta_dispatch.h>
#include <ATen/ops/_softmax_backward_data_meta_dispatch.h>
#include <ATen/ops/_softmax_meta_dispatch.h>

#include "ops/kernels/common.h"

namespace tenon {
namespace {

namespace meta = at::meta;

bool SoftmaxTakes(const Tensor& in, const Tensor& out) {
  return in.dim() > 0 && in.numel() > 0 && IsIn(in.scalar_type(), kFloats) &&
         in.dtype() == out.dtype() && in.sizes() == out.sizes() && Writable(out, {in});
}

template <auto check, int logarithm>
bool Softmax(const Tensor& self, int64_t dim, bool half_to_float, Tensor out) {
  if (half_to_float || !SoftmaxTakes(self, check(self, dim, false, out))) return false;
  KernelCall call(out.device());
  return call.Run(&TenonKernels::softmax, {.dim = int32_t(at::maybe_wrap_dim(dim, self.dim())),
                                           .logarithm = logarithm,
                                           .out = call.Out(out),
                                           .in = call.In(self)});
}

template <auto check, int logarithm>
bool SoftmaxBackward(const Tensor& grad, const Tensor& result, int64_t dim, ScalarType dtype,
                     Tensor out) {
  check(grad, result, dim, dtype, out);
  if (!SoftmaxTakes(grad, out) || !SoftmaxTakes(result, out)) return false;
  KernelCall call(out.device());
  const TenonTensor* grad_in = call.Out(out);
  return call.Run(&TenonKernels::softmax_backward,
                  {.dim = int32_t(at::maybe_wrap_dim(dim, grad.dim())),
                   .logarithm = logarithm,
                   .out = call.In(result),
                   .grad_out = call.In(grad),
                   .grad_in = grad_in});
}

const AdapterTable kSoftmax(TENON_KERNEL(softmax),
                            {{"_softmax.out", Typed(Softmax<meta::_softmax_outf, 0>)},
                             {"_log_softmax.out", Typed(Softmax<meta::_log_softmax_outf, 1>)}});
const AdapterTable kSoftmaxBackward(
    TENON_KERNEL(softmax_backward),
    {{"_softmax_backward_data.out", Typed(SoftmaxBackward<meta::_softmax_backward_data_outf, 0>)},
     {"_log_softmax_backward_data.out",
      Typed(SoftmaxBackward<meta::_log_softmax_backward_data_outf, 1>)}});

}  // namespace
}  // namespace tenon
