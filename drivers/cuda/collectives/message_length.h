#ifndef TENON_DRIVERS_CUDA_COLLECTIVES_MESSAGE_LENGTH_H_
#define TENON_DRIVERS_CUDA_COLLECTIVES_MESSAGE_LENGTH_H_

#include <cstdint>

#include "drivers/cuda/kernels/support/call.h"

namespace tenon::cuda {

// Loading a kernel may wait for all running work, and so for a collective that waits for its peers.
// Call this before any is queued.
void LoadLengthKernel(Device& device);
// Writes an int64.
void SetLength(Call& call, const Tensor& place, int64_t bytes);
// Posts a fault, to the stream and to `group`, unless the int64 at `sent` is `expected`.
void ExpectLength(Call& call, const Tensor& sent, int64_t expected, Fault* group);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COLLECTIVES_MESSAGE_LENGTH_H_
