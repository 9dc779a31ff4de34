#ifndef TENON_DRIVERS_CUDA_COLLECTIVES_MESSAGE_LENGTH_H_
#define TENON_DRIVERS_CUDA_COLLECTIVES_MESSAGE_LENGTH_H_

#include <cstdint>

#include "drivers/cuda/kernels/support/call.h"

namespace tenon::cuda {

// Posts a fault, to the stream and to `group`, unless the int64 at `sent` is `expected`.
void ExpectLength(Call& call, const Tensor& sent, int64_t expected, Fault* group);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COLLECTIVES_MESSAGE_LENGTH_H_
