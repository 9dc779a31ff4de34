// One rank's NCCL communicators for a group.
//
// A group starts with one, for its collectives. NCCL runs the calls on a communicator one after
// another, so messages cannot share that one, nor one with those of another peer or direction.
// Each route (tenon/ext/routes.h) therefore gets a communicator of its two ranks when it is opened.
#ifndef TENON_DRIVERS_CUDA_COLLECTIVES_COMMUNICATOR_H_
#define TENON_DRIVERS_CUDA_COLLECTIVES_COMMUNICATOR_H_

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "drivers/cuda/collectives/lane.h"

namespace tenon::cuda {

// The ranks that send and receive. On the route's lane they are ranks 0 and 1.
using Route = std::pair<int, int>;

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  // The group's GPU must be current.
  Communicator(TenonContext& context, const TenonGroup& group);

  // Waits for the other ranks. Whether or not it throws, health->Close() must follow.
  void Connect(const Lane::Plan& plan);

  // Throws unless `peer` is another rank.
  Route RouteOf(bool is_send, int peer) const;
  void Open(Route route, const ncclUniqueId& id);
  // Throws unless the route has been given to Open.
  Lane& LaneOf(Route route);

  const int rank, world;
  const std::shared_ptr<Health> health;
  const std::shared_ptr<Lane> collectives = std::make_shared<Lane>(health);

 private:
  void Inspect();

  TenonContext& context_;
  std::mutex mutex_;
  std::map<Route, std::shared_ptr<Lane>> routes_;
};

}  // namespace tenon::cuda

struct TenonCommunicator {
  ~TenonCommunicator() { shared->health->Close(); }  // NOLINT(bugprone-exception-escape)

  const std::shared_ptr<tenon::cuda::Communicator> shared;
};

#endif  // TENON_DRIVERS_CUDA_COLLECTIVES_COMMUNICATOR_H_
