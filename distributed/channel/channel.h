// A group's connection for one kind of tensor, with its own order of calls and its own failure.
//
// A group has two, for CPU and for device tensors, because programs use them from different
// threads: an asynchronous checkpoint gathers CPU tensors while training goes on.
#ifndef TENON_DISTRIBUTED_CHANNEL_CHANNEL_H_
#define TENON_DISTRIBUTED_CHANNEL_CHANNEL_H_

#include <memory>
#include <string>

#include "distributed/channel/collectives.h"
#include "distributed/channel/point_to_point.h"

namespace tenon {

struct Channel {
  // `driver` may be null. `gloo` may be if the driver matches freely. `device` is the one that the
  // driver was offered. With `compare_calls`, the ranks compare each collective before it runs.
  // Without a driver, collectives go to `machines` if there is one.
  Channel(const GroupStore& store, const std::shared_ptr<Transport>& driver,
          const std::shared_ptr<Transport>& gloo, c10::Device device, bool compare_calls,
          const std::shared_ptr<Transport>& machines = nullptr)
      : watchdog(std::make_shared<Watchdog>(store)),
        collectives(std::make_shared<Collectives>(store, watchdog, driver ? driver : machines, gloo,
                                                  device, compare_calls)),
        messages(std::make_shared<PointToPoint>(store.group(), watchdog, driver, gloo)) {
    if (driver) watchdog->Watch(driver);
    if (gloo) watchdog->Watch(gloo);
    if (machines) watchdog->Watch(machines);
    messages->Open();
  }

  // Ends all work, and lets go of the transports.
  void Close(const std::string& reason) const {
    watchdog->Close(reason);
    collectives->Close();
    messages->Close();
  }

  const std::shared_ptr<Watchdog> watchdog;
  const std::shared_ptr<Collectives> collectives;
  const std::shared_ptr<PointToPoint> messages;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_CHANNEL_CHANNEL_H_
