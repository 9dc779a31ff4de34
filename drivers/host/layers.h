// The fused kernels. Each declines what ATen's own does as fast.
#ifndef TENON_DRIVERS_HOST_LAYERS_H_
#define TENON_DRIVERS_HOST_LAYERS_H_

#include "tenon/driver.h"

namespace tenon::host {

TenonStatus Norm(const TenonCore* core, const TenonLaunch* launch, const TenonNorm& call);
TenonStatus NormBackward(const TenonCore* core, const TenonLaunch* launch, const TenonNorm& call);
TenonStatus Attention(const TenonCore* core, const TenonLaunch* launch, const TenonAttention& call);
TenonStatus AttentionBackward(const TenonCore* core, const TenonLaunch* launch,
                              const TenonAttention& call);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_LAYERS_H_
