// Level 3 on NCCL.
#include "drivers/cuda/collectives/collectives.h"

#include <bit>
#include <span>
#include <vector>

#include "drivers/cuda/collectives/communicator.h"
#include "drivers/cuda/collectives/messages.h"
#include "drivers/cuda/collectives/rendezvous.h"
#include "drivers/cuda/collectives/side_kernels.h"
#include "tenon/ext/batch.h"
#include "tenon/ext/split.h"

namespace tenon::cuda {
namespace {

// `plan` may wait for the other ranks.
void Join(TenonContext* context, const TenonGroup& group, const std::function<Lane::Plan()>& plan,
          TenonCommunicator** comm, uint64_t* features) {
  const DeviceScope scope(context->DeviceAt(group.device).gpu);
  LoadSideKernels(context->DeviceAt(group.device));
  auto made = std::make_shared<TenonCommunicator>(std::make_shared<Communicator>(*context, group));
  made->shared->Connect(plan());
  const std::lock_guard lock(context->mutex);
  *comm = made.get();
  context->groups.emplace(*comm, std::move(made));
  *features = TENON_HAS_AVG;
}

void Create(TenonContext* context, const TenonGroup* group, TenonCommunicator** comm,
            uint64_t* features) {
  // The device may be only the core's guess, so a declined group must not have made it current.
  const ncclUniqueId id = Rendezvous(*context, *group);
  const auto plan = [&] {
    return Lane::Plan{.id = id, .rank = group->rank, .world = group->world};
  };
  Join(context, *group, plan, comm, features);
}

void Split(TenonContext* context, TenonCommunicator* parent, int32_t color, const TenonGroup* group,
           TenonCommunicator** comm, uint64_t* features) {
  Lane& lane = *parent->shared->collectives;
  if (group == nullptr) {
    const DeviceScope scope(parent->shared->health->gpu);
    lane.Split(NCCL_SPLIT_NOCOLOR, 0);
    return;
  }
  Join(
      context, *group, [&] { return Lane::Plan{.made = lane.Split(color, group->rank)}; }, comm,
      features);
}

void Destroy(TenonContext* context, TenonCommunicator* comm) {
  std::unique_lock lock(context->mutex);
  const auto closing = context->groups.extract(comm);
  lock.unlock();
}

void Abort(TenonContext*, TenonCommunicator* comm, const char* reason) {
  comm->shared->health->Fail(Error(TENON_FAILED, reason));
}

void Query(TenonContext*, TenonCommunicator* comm) { comm->shared->health->ThrowIfFailed(); }

// ---- Collectives

ncclDataType_t NcclType(TenonDtype dtype) {
  // clang-format off
  switch (dtype) {
    case TENON_UINT8: return ncclUint8;
    case TENON_INT8: return ncclInt8;
    case TENON_INT32: return ncclInt32;
    case TENON_INT64: return ncclInt64;
    case TENON_FLOAT16: return ncclFloat16;
    case TENON_BFLOAT16: return ncclBfloat16;
    case TENON_FLOAT32: return ncclFloat32;
    case TENON_FLOAT64: return ncclFloat64;
    default: throw Error(TENON_INVALID, "NCCL has no dtype ", dtype);
  }
  // clang-format on
}

// ncclAvg multiplies by 1 / world in the tensor's dtype, which is exact only for a power of two.
// float16 takes it regardless, since its sum may overflow. On one rank, some releases of NCCL leave
// the last elements of an average unwritten.
bool AveragesOnNccl(TenonDtype dtype, unsigned world) {
  return world > 1 && (std::has_single_bit(world) || dtype == TENON_FLOAT16);
}

ncclRedOp_t NcclReduction(int32_t reduction, TenonDtype dtype, int world) {
  // clang-format off
  switch (reduction) {
    case TENON_SUM: return ncclSum;
    case TENON_PRODUCT: return ncclProd;
    case TENON_MIN: return ncclMin;
    case TENON_MAX: return ncclMax;
    case TENON_AVG: return AveragesOnNccl(dtype, world) ? ncclAvg : ncclSum;
    default: throw Error(TENON_INVALID, "NCCL has no reduction ", reduction);
  }
  // clang-format on
}

enum class Kind { kAllReduce, kReduceScatter, kAllGather, kBroadcast, kAllToAll };

struct Piece {
  const char* in;
  char* out;
  uint64_t count;
};

// An average that NCCL has only summed. FSDP's outputs lie end to end, and take one launch.
void DivideAll(Device& device, cudaStream_t stream, std::span<const Piece> pieces, TenonDtype dtype,
               int world) {
  for (auto next = pieces.begin(); next != pieces.end();) {
    char* const start = next->out;
    uint64_t count = 0;
    for (; next != pieces.end() && next->out == start + count * ElementSize(dtype); ++next) {
      count += next->count;
    }
    Divide(device, stream, start, dtype, static_cast<int64_t>(count), world);
  }
}

// The pieces are one group of NCCL's calls, which it runs in as few kernels as it can.
template <Kind kind>
void Run(TenonContext* context, Communicator& group, const TenonLaunch& launch,
         std::span<const Piece> pieces, TenonDtype dtype, int32_t reduction, int root = 0) {
  constexpr bool kReduces = kind == Kind::kAllReduce || kind == Kind::kReduceScatter;
  const ncclDataType_t type = NcclType(dtype);
  const ncclRedOp_t op = kReduces ? NcclReduction(reduction, dtype, group.world) : ncclSum;
  const auto calls = [&](ncclComm_t comm, cudaStream_t stream) {
    for (const auto& [in, out, count] : pieces) {
      if constexpr (kind == Kind::kAllReduce) {
        TENON_NCCL(ncclAllReduce, in, out, count, type, op, comm, stream);
      } else if constexpr (kind == Kind::kReduceScatter) {
        TENON_NCCL(ncclReduceScatter, in, out, count, type, op, comm, stream);
      } else if constexpr (kind == Kind::kAllGather) {
        TENON_NCCL(ncclAllGather, in, out, count, type, comm, stream);
      } else if constexpr (kind == Kind::kBroadcast) {
        TENON_NCCL(ncclBroadcast, in, out, count, type, root, comm, stream);
      } else {
        for (int peer = 0; peer < group.world; ++peer) {
          const uint64_t at = peer * count * ElementSize(dtype);
          TENON_NCCL(ncclSend, in + at, count, type, peer, comm, stream);
          TENON_NCCL(ncclRecv, out + at, count, type, peer, comm, stream);
        }
      }
    }
  };
  const Call call(*context, launch);
  const bool divides = kReduces && reduction == TENON_AVG && op == ncclSum && group.world > 1;
  group.collectives->Queue(launch, MarkOf(call.stream()), calls, [&](cudaStream_t stream) {
    if (divides) DivideAll(call.device(), stream, pieces, dtype, group.world);
  });
}

template <Kind kind>
void Collect(TenonContext* context, TenonCommunicator* comm, const TenonLaunch* launch,
             const TenonCollective* args) {
  if (args->count == 0) return Query(context, comm);
  char* out = static_cast<char*>(args->out->address);
  const char* in = kind == Kind::kBroadcast ? out : static_cast<const char*>(args->in->address);
  const Piece piece{in, out, args->count};
  Run<kind>(context, *comm->shared, *launch, {&piece, 1}, args->dtype, args->reduction, args->root);
}

// NCCL neither widens nor pads, so the core copies the inputs that need it.
template <Kind kind>
void Batch(TenonContext* context, TenonCommunicator* comm, const TenonLaunch* launch,
           const TenonBatch* batch) {
  std::vector<Piece> pieces;
  pieces.reserve(batch->count);
  for (const TenonBatchEntry* entry : std::span(batch->entries, batch->count)) {
    pieces.push_back({static_cast<const char*>(entry->in->address),
                      static_cast<char*>(entry->out->address), entry->count});
  }
  Run<kind>(context, *comm->shared, *launch, pieces, batch->dtype, batch->reduction);
}

constexpr TenonBatches kBatches = {.extension = {sizeof(TenonBatches), TENON_EXT_BATCH, 1},
                                   .all_gather = Guard<Batch<Kind::kAllGather>>,
                                   .reduce_scatter = Guard<Batch<Kind::kReduceScatter>>};
constexpr TenonSplits kSplits = {{sizeof(TenonSplits), TENON_EXT_SPLIT, 1}, Guard<Split>};

}  // namespace

const TenonCollectives kCollectives = {
    .size = sizeof(TenonCollectives),
    .create = Guard<Create>,
    .destroy = Guard<Destroy>,
    .abort = Guard<Abort>,
    .query = Guard<Query>,
    .all_reduce = Guard<Collect<Kind::kAllReduce>>,
    .all_gather = Guard<Collect<Kind::kAllGather>>,
    .reduce_scatter = Guard<Collect<Kind::kReduceScatter>>,
    .broadcast = Guard<Collect<Kind::kBroadcast>>,
    .exchange = Guard<Exchange>,
    .all_to_all = Guard<Collect<Kind::kAllToAll>>,
};

std::vector<const TenonExtension*> CollectiveExtensions() {
  return {&kBatches.extension, &kRoutes.extension, &kSplits.extension};
}

}  // namespace tenon::cuda
