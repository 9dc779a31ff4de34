#ifndef TENON_DRIVERS_CUDA_COLLECTIVES_COLLECTIVES_H_
#define TENON_DRIVERS_CUDA_COLLECTIVES_COLLECTIVES_H_

#include <vector>

#include "tenon/driver.h"

namespace tenon::cuda {

// Level 3: from collectives.cc, or from no_nccl.cc where the build found no NCCL.
extern const TenonCollectives kCollectives;
std::vector<const TenonExtension*> CollectiveExtensions();

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COLLECTIVES_COLLECTIVES_H_
