// The two small kernels that go with NCCL's calls.
#ifndef TENON_DRIVERS_CUDA_COLLECTIVES_SIDE_KERNELS_H_
#define TENON_DRIVERS_CUDA_COLLECTIVES_SIDE_KERNELS_H_

#include <cstdint>
#include <span>

#include "drivers/cuda/kernels/support/call.h"

namespace tenon::cuda {

// Loading a kernel may wait for all running work, and so for a collective that waits for its peers.
// Call this before any is queued.
void LoadSideKernels(Device& device);

void SetLengths(Call& call, int64_t* places, std::span<const int64_t> lengths);
// Posts a fault, to the stream and to `group`, unless those at `sent` are the ones expected.
void ExpectLengths(Call& call, int64_t* sent, std::span<const int64_t> expected, Fault* group);

// In place, for bfloat16, float32 and float64.
void Divide(Device& device, cudaStream_t stream, void* data, TenonDtype dtype, int64_t count,
            int divisor);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COLLECTIVES_SIDE_KERNELS_H_
