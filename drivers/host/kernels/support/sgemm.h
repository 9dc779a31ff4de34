// Products of float32 matrices on oneDNN's sgemm. The result is row-major, and each input is that
// or its transpose.
#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_SGEMM_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_SGEMM_H_

#include "drivers/host/kernels/support/matrices.h"
#include "tenon/driver.h"

namespace tenon::host {

#ifdef __x86_64__
inline constexpr bool kHasFastSgemm = true;
#else
inline constexpr bool kHasFastSgemm = false;
#endif

// One matrix of the batch, as it lies. It does not throw, so a thread of the pool may call it.
bool TrySgemm(const Gemm& gemm, int64_t matrix = 0);

// The whole batch, shared among the threads.
void Sgemm(const TenonCore* core, const Gemm& gemm);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_SGEMM_H_
