#include "drivers/cuda/collectives/communicator.h"

#include <vector>

namespace tenon::cuda {
namespace {

// A lane's buffers grow with its thread blocks, and a rank may have many routes.
constexpr int kRouteBlocks = 8;

}  // namespace

Communicator::Communicator(TenonContext& context, const TenonGroup& group)
    : rank(group.rank),
      world(group.world),
      health(std::make_shared<Health>(context, group)),
      context_(context) {}

void Communicator::Connect(const Lane::Plan& plan) {
  collectives->Open(plan);
  health->Spawn([self = shared_from_this()] {
    try {
      const DeviceScope scope(self->health->gpu);
      self->health->Patrol([&] { self->Inspect(); });
      self->Inspect();
    } catch (const Error& error) {
      self->health->Fail(error);
    }
    self->health->NoteInspection(/*last=*/true);
  });
  health->Await("connecting to the other ranks", [&] { return collectives->is_open(); });
}

void Communicator::Inspect() {
  std::vector<Lane*> lanes = {collectives.get()};
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [route, lane] : routes_) lanes.push_back(lane.get());
  }
  for (Lane* lane : lanes) lane->Inspect();
  health->NoteInspection(/*last=*/false);
}

Route Communicator::RouteOf(bool is_send, int peer) const {
  if (peer < 0 || peer >= world || peer == rank) {
    throw Error(TENON_INVALID, "rank ", rank, " has no peer ", peer);
  }
  return is_send ? Route(rank, peer) : Route(peer, rank);
}

void Communicator::Open(Route route, const ncclUniqueId& id) {
  const bool sends = route.first == rank;
  const auto first_message = [sends, &context = context_](ncclComm_t comm, cudaStream_t stream) {
    void* const byte = context.NewFault();  // The route's own, in memory that need not be freed.
    sends ? TENON_NCCL(ncclSend, byte, 1, ncclUint8, 1, comm, stream)
          : TENON_NCCL(ncclRecv, byte, 1, ncclUint8, 0, comm, stream);
  };
  const std::lock_guard lock(mutex_);
  const auto [entry, fresh] = routes_.try_emplace(route, std::make_shared<Lane>(health));
  if (!fresh) throw Error(TENON_INVALID, "a route was opened twice");
  entry->second->Open({.id = id,
                       .rank = sends ? 0 : 1,
                       .world = 2,
                       .most_blocks = kRouteBlocks,
                       .first_message = first_message});
}

Lane& Communicator::LaneOf(Route route) {
  const std::lock_guard lock(mutex_);
  if (const auto found = routes_.find(route); found != routes_.end()) return *found->second;
  throw Error(TENON_INVALID, "the route from rank ", route.first, " to rank ", route.second,
              " was never opened");
}

}  // namespace tenon::cuda
