// The gradient scaler's unscaling and its check for infinities.
#include <algorithm>

#include "ops/kernels/multi_tensor.h"

namespace tenon {
namespace {

bool Unscale(const Tensors& grads, const Tensor& found_inf, const Tensor& inverse_scale) {
  if (!std::ranges::all_of(grads, CanUpdate) || !IsAbsentOrOneFloat(found_inf) ||
      !IsAbsentOrOneFloat(inverse_scale)) {
    return false;
  }
  KernelCall call(found_inf.device());
  Lists lists(call, grads);
  const TenonTensor* flag = call.Out(found_inf);
  return lists.count() == 0 ||
         call.Run(&TenonKernels::unscale, {.count = lists.count(),
                                           .grads = lists.Describe(grads),
                                           .inverse_scale = call.In(inverse_scale),
                                           .found_inf = flag});
}

const AdapterTable kUnscale(TENON_KERNEL(unscale),
                            {{"_amp_foreach_non_finite_check_and_unscale_", Typed(Unscale)}});

}  // namespace
}  // namespace tenon
