// Level 3 on NCCL.
#include "drivers/cuda/collectives/collectives.h"

#include <bit>
#include <map>
#include <vector>

#include "drivers/cuda/collectives/communicator.h"
#include "drivers/cuda/collectives/message_length.h"
#include "drivers/cuda/collectives/rendezvous.h"
#include "drivers/cuda/kernels/support/portable.h"

struct TenonCommunicator {
  ~TenonCommunicator() { shared->Close(); }  // NOLINT(bugprone-exception-escape)

  const std::shared_ptr<tenon::cuda::Communicator> shared;
};

namespace tenon::cuda {
namespace {

void Create(TenonContext* context, const TenonGroup* group, TenonCommunicator** comm,
            uint64_t* features) {
  // The device may be only the core's guess, so a declined group must not have made it current.
  const LaneIds ids = Rendezvous(*context, *group);
  const DeviceScope scope(context->DeviceAt(group->device).gpu);
  LoadLengthKernel(context->DeviceAt(group->device));
  auto made = std::make_shared<TenonCommunicator>(std::make_shared<Communicator>(*context, *group));
  made->shared->Connect(ids);
  const std::lock_guard lock(context->mutex);
  *comm = made.get();
  context->groups.emplace(*comm, std::move(made));
  *features = TENON_HAS_AVG;
}

void Destroy(TenonContext* context, TenonCommunicator* comm) {
  std::unique_lock lock(context->mutex);
  const auto closing = context->groups.extract(comm);
  lock.unlock();
}

void Abort(TenonContext*, TenonCommunicator* comm, const char* reason) {
  comm->shared->Fail(Error(TENON_FAILED, reason));
}

void Query(TenonContext*, TenonCommunicator* comm) { comm->shared->ThrowIfFailed(); }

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

ncclRedOp_t NcclReduction(const TenonCollective& args, int world) {
  // clang-format off
  switch (args.reduction) {
    case TENON_SUM: return ncclSum;
    case TENON_PRODUCT: return ncclProd;
    case TENON_MIN: return ncclMin;
    case TENON_MAX: return ncclMax;
    case TENON_AVG: return AveragesOnNccl(args.dtype, world) ? ncclAvg : ncclSum;
    default: throw Error(TENON_INVALID, "NCCL has no reduction ", args.reduction);
  }
  // clang-format on
}

enum class Kind { kAllReduce, kReduceScatter, kAllGather, kBroadcast, kAllToAll };

template <Kind kind>
void Collect(TenonContext* context, TenonCommunicator* handle, const TenonLaunch* launch,
             const TenonCollective* args) {
  Communicator& group = *handle->shared;
  const uint64_t count = args->count;
  if (count == 0) return group.ThrowIfFailed();
  constexpr bool kReduces = kind == Kind::kAllReduce || kind == Kind::kReduceScatter;
  const ncclDataType_t type = NcclType(args->dtype);
  const ncclRedOp_t op = kReduces ? NcclReduction(*args, group.world) : ncclSum;
  char* out = static_cast<char*>(args->out->address);
  const char* in = kind == Kind::kBroadcast ? out : static_cast<const char*>(args->in->address);

  Call call(*context, *launch);
  Communicator::Part part{kCollectiveLane};
  part.calls = [&](ncclComm_t comm, cudaStream_t stream) {
    if constexpr (kind == Kind::kAllReduce) {
      TENON_NCCL(ncclAllReduce, in, out, count, type, op, comm, stream);
    } else if constexpr (kind == Kind::kReduceScatter) {
      TENON_NCCL(ncclReduceScatter, in, out, count, type, op, comm, stream);
    } else if constexpr (kind == Kind::kAllGather) {
      TENON_NCCL(ncclAllGather, in, out, count, type, comm, stream);
    } else if constexpr (kind == Kind::kBroadcast) {
      TENON_NCCL(ncclBroadcast, in, out, count, type, args->root, comm, stream);
    } else {
      for (int peer = 0; peer < group.world; ++peer) {
        const uint64_t at = peer * count * ElementSize(args->dtype);
        TENON_NCCL(ncclSend, in + at, count, type, peer, comm, stream);
        TENON_NCCL(ncclRecv, out + at, count, type, peer, comm, stream);
      }
    }
  };
  if (kReduces && args->reduction == TENON_AVG && op == ncclSum) {
    part.then = [&](cudaStream_t stream) {
      call.UseStream(stream);
      DivideBy(call, {out, args->dtype, {static_cast<int64_t>(count)}, {1}}, group.world);
    };
  }
  group.Run(call, {part});
}

// ---- Exchanges. NCCL does not compare a send's length with its receive's, so the length goes
// first.

void Exchange(TenonContext* context, TenonCommunicator* handle, const TenonLaunch* launch,
              const TenonExchange* args) {
  Communicator& group = *handle->shared;
  group.ThrowIfFailed();
  Call call(*context, *launch);
  const Tensor lengths = call.Scratch(TENON_INT64, {args->count + 1});
  char* spare = lengths.Narrowed(0, args->count, 1).data;
  const auto length = [&](int i) { return lengths.Narrowed(0, i, 1); };
  std::map<LaneName, std::vector<int>> by_lane;
  for (int i = 0; i < args->count; ++i) {
    const TenonTransfer& each = *args->transfers[i];
    if (each.peer < 0 || each.peer >= group.world || each.peer == group.rank) {
      throw Error(TENON_INVALID, "rank ", group.rank, " has no peer ", each.peer);
    }
    by_lane[each.is_send != 0 ? LaneBetween(group.rank, each.peer)
                              : LaneBetween(each.peer, group.rank)]
        .push_back(i);
    if (each.is_send != 0) SetLength(call, length(i), each.bytes);
    if (each.source != nullptr) *each.source = each.is_send != 0 ? group.rank : each.peer;
  }

  std::vector<Communicator::Part> parts;
  parts.reserve(by_lane.size());
  for (const auto& entry : by_lane) {
    parts.push_back(
        {entry.first, [&, places = &entry.second](ncclComm_t comm, cudaStream_t stream) {
           for (const int i : *places) {
             const TenonTransfer& each = *args->transfers[i];
             const auto move = [&](void* data, size_t bytes) {
               each.is_send != 0
                   ? TENON_NCCL(ncclSend, data, bytes, ncclUint8, each.peer, comm, stream)
                   : TENON_NCCL(ncclRecv, data, bytes, ncclUint8, each.peer, comm, stream);
             };
             move(length(i).data, sizeof(int64_t));
             // An empty message moves a spare byte, so that the two sides' calls always pair up.
             each.bytes > 0 ? move(each.data->address, each.bytes) : move(spare, 1);
           }
         }});
  }
  group.Run(call, parts);

  for (int i = 0; i < args->count; ++i) {
    const TenonTransfer& each = *args->transfers[i];
    if (each.is_send == 0) ExpectLength(call, length(i), each.bytes, group.fault);
  }
}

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

}  // namespace tenon::cuda
