#ifndef TENON_DRIVERS_HOST_KERNELS_MATMUL_H_
#define TENON_DRIVERS_HOST_KERNELS_MATMUL_H_

#include "drivers/host/kernels/support/matmul_primitives.h"
#include "tenon/driver.h"

namespace tenon::host {

// The ABI's matmul kernel, for float32, bfloat16 and float16. It declines other dtypes.
TenonStatus Matmul(const TenonCore* core, MatmulPrimitives& primitives, const TenonLaunch* launch,
                   const TenonMatmul& call);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_MATMUL_H_
