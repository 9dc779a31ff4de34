#ifndef TENON_DRIVERS_HOST_COLLECTIVES_REDUCE_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_REDUCE_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "tenon/driver.h"

namespace tenon::host {

struct Contribution {
  const char* values;
  TenonDtype dtype;      // The result's, or a 16-bit float where that is float32.
  double premultiplier;  // Read for TENON_PREMUL_SUM only.
};

bool CanReduce(TenonDtype dtype, int32_t reduction);

// Combines `count` elements of each contribution, from first to last, so the bits depend on nothing
// else. 16-bit floats are combined in float32 and rounded once. `out` may be one of the inputs.
void Reduce(char* out, std::span<const Contribution> inputs, size_t count, TenonDtype dtype,
            int32_t reduction);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_REDUCE_H_
