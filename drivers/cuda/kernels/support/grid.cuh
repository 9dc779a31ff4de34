// How work is spread over threads. This and team.cuh hold all the code that only a GPU can run; the
// tests put a CPU's version in their place, and run every kernel on it.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_GRID_CUH_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_GRID_CUH_

#ifdef __CUDACC__

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "drivers/cuda/kernels/support/call.h"

namespace tenon::cuda {

constexpr int kWarp = 32, kBlock = 256;
// About as many threads as the largest GPUs run at once. It is no property of the device, so that
// sums come out the same on all of them.
constexpr int64_t kBusyThreads = 1 << 18;

__device__ inline void AtomicAdd(float* sum, float term) { atomicAdd(sum, term); }
__device__ inline void AtomicAdd(double* sum, double term) { atomicAdd(sum, term); }
__device__ inline void AtomicAdd(int64_t* sum, int64_t term) {
  atomicAdd(reinterpret_cast<unsigned long long*>(sum), static_cast<unsigned long long>(term));
}

template <typename... Parameters>
void Launch(Call& call, void (*kernel)(Parameters...), int64_t threads,
            std::type_identity_t<Parameters>... parameters) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA's limit on a kernel's parameters");
  if (threads == 0) return;
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(DivideUp(threads, kBlock), 1 << 30));
  void* addresses[] = {&parameters...};
  TENON_CUDA(cudaLaunchKernel, reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(kBlock),
             addresses, 0, call.stream());
}

// Naming kListed<kernel> lists the kernel when the library is loaded.
template <auto kernel>
inline const bool kListed = ListKernel(reinterpret_cast<const void*>(kernel));

template <typename Body>
__global__ void __launch_bounds__(kBlock)
    RunThreads(int64_t count, const __grid_constant__ Body body) {
  const int64_t threads = int64_t{gridDim.x} * kBlock;
  for (int64_t i = int64_t{blockIdx.x} * kBlock + threadIdx.x; i < count; i += threads) body(i);
}

// Queues body(i) for each i below `count`, in any order.
template <typename Body>
void ForEach(Call& call, int64_t count, const Body& body) {
  static_cast<void>(kListed<RunThreads<Body>>);
  Launch(call, RunThreads<Body>, count, count, body);
}

}  // namespace tenon::cuda

#endif  // __CUDACC__

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_GRID_CUH_
