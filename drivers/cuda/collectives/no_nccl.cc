// In place of the collectives, where the build found no NCCL. It declines every group, so that the
// user learns why Gloo serves it.
#include "drivers/cuda/collectives/collectives.h"
#include "drivers/cuda/runtime/context.h"

namespace tenon::cuda {
namespace {

template <typename... Arguments>
TenonStatus Decline(TenonContext* context, Arguments...) {
  return context->core->fail(
      TENON_DECLINED,
      "the CUDA driver was built without NCCL. Install NCCL and build the driver again");
}

}  // namespace

const TenonCollectives kCollectives = {
    .size = sizeof(TenonCollectives),
    .create = Decline,
    .destroy = Decline,
    .abort = Decline,
    .query = Decline,
    .all_reduce = Decline,
    .all_gather = Decline,
    .reduce_scatter = Decline,
    .broadcast = Decline,
    .exchange = Decline,
};

std::vector<const TenonExtension*> CollectiveExtensions() { return {}; }

}  // namespace tenon::cuda
