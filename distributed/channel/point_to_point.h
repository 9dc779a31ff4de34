// A channel's sends and receives.
//
// They need no order among themselves but that of the messages to one peer, so they take no turn as
// collectives do. Each call starts on the caller's thread, which keeps that order. It has a stream
// of its own, and a thread too if more is left to do, so no message waits behind another peer's.
#ifndef TENON_DISTRIBUTED_CHANNEL_POINT_TO_POINT_H_
#define TENON_DISTRIBUTED_CHANNEL_POINT_TO_POINT_H_

#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "distributed/health/watchdog.h"
#include "distributed/transport/transport.h"

namespace tenon {

class PointToPoint : public std::enable_shared_from_this<PointToPoint> {
 public:
  // Channel's constructor describes the arguments.
  PointToPoint(GroupStore store, std::shared_ptr<Watchdog> watchdog,
               std::shared_ptr<Transport> driver, std::shared_ptr<Transport> gloo)
      : store_(std::move(store)),
        watchdog_(std::move(watchdog)),
        driver_(std::move(driver)),
        gloo_(std::move(gloo)),
        sent_(group_.world),
        received_(group_.world) {}

  // Messages that take one route reach the transport together.
  std::vector<std::shared_ptr<Job>> Submit(std::vector<Message> messages);
  void Close();

 private:
  std::shared_ptr<Job> StartExchange(const std::shared_ptr<Transport>& transport,
                                     std::vector<Message> messages);
  std::function<void()> Exchange(Transport& transport, const Call& call,
                                 const std::vector<Message>& messages);
  void ReceiveFromAnySender(Transport& transport, const Call& call, Message message,
                            uint64_t place);

  GroupStore store_;
  const Membership& group_ = store_.group();
  const std::shared_ptr<Watchdog> watchdog_;

  std::mutex mutex_;
  std::shared_ptr<Transport> driver_, gloo_;

  // For a driver that cannot receive from any source: the messages so far, by peer.
  std::recursive_mutex counting_;
  std::vector<uint64_t> sent_, received_;
  uint64_t open_receives_ = 0, matched_receives_ = 0;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_CHANNEL_POINT_TO_POINT_H_
