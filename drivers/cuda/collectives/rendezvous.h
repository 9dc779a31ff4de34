#ifndef TENON_DRIVERS_CUDA_COLLECTIVES_RENDEZVOUS_H_
#define TENON_DRIVERS_CUDA_COLLECTIVES_RENDEZVOUS_H_

#include "drivers/cuda/collectives/nccl_library.h"
#include "drivers/cuda/runtime/context.h"

namespace tenon::cuda {

// Called on every rank. Each tells rank 0 about itself through the store, and rank 0 tells all of
// them NCCL's id. Throws TENON_DECLINED on every rank if NCCL cannot serve the group.
ncclUniqueId Rendezvous(TenonContext& context, const TenonGroup& group);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COLLECTIVES_RENDEZVOUS_H_
