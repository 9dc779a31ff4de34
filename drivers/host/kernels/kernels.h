// The fused kernels. Each declines what ATen's own does as fast.
#ifndef TENON_DRIVERS_HOST_KERNELS_KERNELS_H_
#define TENON_DRIVERS_HOST_KERNELS_KERNELS_H_

#include "tenon/driver.h"

namespace tenon::host {

TenonStatus Norm(const TenonCore* core, const TenonLaunch* launch, const TenonNorm& call);
TenonStatus NormBackward(const TenonCore* core, const TenonLaunch* launch, const TenonNorm& call);
TenonStatus Attention(const TenonCore* core, const TenonLaunch* launch, const TenonAttention& call);
TenonStatus AttentionBackward(const TenonCore* core, const TenonLaunch* launch,
                              const TenonAttention& call);

inline constexpr char kMaxPoolSchema[] =
    "aten::max_pool2d_with_indices.out(Tensor self, int[2] kernel_size, int[2] stride=[], "
    "int[2] padding=0, int[2] dilation=1, bool ceil_mode=False, *, Tensor(a!) out, "
    "Tensor(b!) indices) -> (Tensor(a!), Tensor(b!))";
TenonStatus MaxPool(const TenonCore* core, const TenonLaunch* launch,
                    const TenonArgument* const* arguments);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_KERNELS_H_
