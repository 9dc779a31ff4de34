#ifndef TENON_DRIVERS_CUDA_COLLECTIVES_COLLECTIVES_H_
#define TENON_DRIVERS_CUDA_COLLECTIVES_COLLECTIVES_H_

#include "tenon/driver.h"

namespace tenon::cuda {

// Level 3: from collectives.cc, or from no_nccl.cc where the build found no NCCL.
extern const TenonCollectives kCollectives;

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COLLECTIVES_COLLECTIVES_H_
