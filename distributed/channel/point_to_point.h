// A channel's sends and receives.
//
// They need no order among themselves but that of the messages to one peer, so they take no turn as
// collectives do. A call starts on the caller's thread if it can. One background thread does the
// rest for all of them, and never waits for any one:
// - it starts a send once its data is known to be sound, and whatever the queue has held back,
//   or whose route was not open;
// - it copies what has arrived into a tensor that the transport could not write.
#ifndef TENON_DISTRIBUTED_CHANNEL_POINT_TO_POINT_H_
#define TENON_DISTRIBUTED_CHANNEL_POINT_TO_POINT_H_

#include <condition_variable>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "distributed/channel/message_queue.h"
#include "distributed/channel/routes.h"

namespace tenon {

class PointToPoint : public std::enable_shared_from_this<PointToPoint> {
 public:
  // Channel's constructor describes the arguments. Open must follow.
  PointToPoint(Membership group, std::shared_ptr<Watchdog> watchdog,
               std::shared_ptr<Transport> driver, std::shared_ptr<Transport> gloo);
  void Open();

  // Messages that take one route reach the transport together, if their lanes have room.
  std::vector<std::shared_ptr<Job>> Submit(std::vector<Message> messages);
  void Close();

 private:
  using PostPtr = std::shared_ptr<Post>;

  // A post whose deliveries wait for its transfer.
  struct Arrival {
    PostPtr post;
    std::shared_ptr<Event> transferred;
  };

  std::shared_ptr<Job> Start(const std::shared_ptr<Transport>& transport,
                             std::vector<Message> messages);
  void StartOnGloo(Transport& gloo, const PostPtr& post);
  void Pump();

  // These need the lock.
  void Enqueue(const PostPtr& post);
  bool StartOnDriver(const PostPtr& post, LeasedStreams& streams);
  bool FindSender(Post& post);
  bool RoutesAreOpen(const Post& post);
  void Tell(int peer, uint64_t messages, uint64_t requests);
  void Hear(int peer, uint64_t notice);
  void WakePump();
  bool ClearInputs();
  bool Deliver(std::unique_lock<std::mutex>& lock);
  void FailAll(std::unique_lock<std::mutex>& lock);

  const Membership group_;
  const std::shared_ptr<Watchdog> watchdog_;

  std::mutex mutex_;
  std::shared_ptr<Transport> driver_, gloo_;
  MessageQueue queue_;
  Routes routes_;
  // By the caller's stream: a send whose data may yet fail, and all that was posted after it.
  std::unordered_map<c10::Stream, std::deque<PostPtr>> uncleared_;
  std::list<Arrival> arrivals_;
  std::condition_variable wanted_;
  bool pumping_ = false, woken_ = false;
  // For a driver that cannot receive from any source, and so must be told the sender: the messages
  // so far, by peer. Each sender tells its count through Gloo.
  std::vector<uint64_t> sent_, received_, announced_;
  std::vector<uint64_t> told_;  // The latest notice to each peer.
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_CHANNEL_POINT_TO_POINT_H_
