#ifndef TENON_DRIVERS_HOST_MATMUL_H_
#define TENON_DRIVERS_HOST_MATMUL_H_

#include "drivers/host/matmul_primitives.h"
#include "tenon/driver.h"

namespace tenon::host {

#ifdef __x86_64__
inline constexpr bool kHasFastSgemm = true;
#else
inline constexpr bool kHasFastSgemm = false;
#endif

// One float32 matrix of a product whose result is row-major, and whose inputs are that or its
// transpose.
bool TrySgemm(const Product& product, int64_t matrix = 0);

// The ABI's matmul kernel, for float32, bfloat16 and float16. It declines other dtypes.
TenonStatus Matmul(const TenonCore* core, MatmulPrimitives& primitives, const TenonLaunch* launch,
                   const TenonMatmul& call);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_MATMUL_H_
