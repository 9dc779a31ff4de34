// The counterpart of CUDA's spin kernel, with which tests hold a stream back.
#ifndef TENON_OPS_SLEEP_H_
#define TENON_OPS_SLEEP_H_

#include <cstdint>

namespace tenon {

// Queues work on the current stream that lasts in proportion to `cycles`, each about a nanosecond
// on a CPU. The ABI has no clock, so the work is a loop of arithmetic, or copies with no compiler.
void Sleep(int64_t cycles);

}  // namespace tenon

#endif  // TENON_OPS_SLEEP_H_
