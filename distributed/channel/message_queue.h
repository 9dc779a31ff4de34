// Decides when a send or a receive may go to the driver, so that any number can be pending.
//
// The messages of one direction, peer and tag form a lane. They keep their order anyway, so they
// share a stream, and the driver holds only the first few. Lanes do not wait for each other, except
// for a stream: a peer has only so many, unless the user is waiting for a message that has none.
#ifndef TENON_DISTRIBUTED_CHANNEL_MESSAGE_QUEUE_H_
#define TENON_DISTRIBUTED_CHANNEL_MESSAGE_QUEUE_H_

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "distributed/channel/run_job.h"

namespace tenon {

struct Lane;

// Messages that start together. Their tensors are dense, and on the transport's device.
struct Post {
  std::shared_ptr<Job> job;
  std::vector<Message> messages;
  // Where the user's tensor is not the one that receives: to and from.
  std::vector<std::pair<at::Tensor, at::Tensor>> deliveries;
  // The ends of the caller's streams, on the job's device and on the transport's.
  std::shared_ptr<Event> ready, relayed;
  TraceOrigin origin;
  std::shared_ptr<void> announced, imminent, traced;
  bool cleared = false;  // Its inputs let it start.

  // The queue's.
  uint64_t number = 0;
  std::vector<std::shared_ptr<Lane>> lanes;
};

// Its owner locks it.
class MessageQueue {
 public:
  // Hands a post to the driver, on those streams. False if its sender is not known yet.
  using Start = std::function<bool(const std::shared_ptr<Post>&, LeasedStreams&)>;

  MessageQueue(Watchdog& watchdog, Start start) : watchdog_(watchdog), start_(std::move(start)) {}

  // Whether the message would have to wait for room in its lane, or behind a receive from any
  // source.
  bool IsCrowded(const Message& message);
  void Add(const std::shared_ptr<Post>& post);
  // These two start what may start, and say whether anything did.
  bool TryStart(const std::shared_ptr<Post>& post);
  bool Advance();
  // Lets the post's lane have a stream beyond its peer's share.
  void Hurry(const Post& post);
  // Whether more than a lone message depends on the post's start: the user's wait, a batch, or a
  // receive from any source.
  bool HoldsUpMore(const Post& post) const;
  bool empty() const { return queued_ == 0; }
  // Takes out all that have not started.
  std::vector<std::shared_ptr<Post>> Clear();

 private:
  using Key = std::tuple<bool, int, int>;  // Whether it sends, the tag and the peer.
  using LanePtr = std::shared_ptr<Lane>;

  // The lanes of one direction and peer.
  struct Share {
    std::list<std::weak_ptr<Lane>> holders;  // Of streams.
    std::deque<LanePtr> waiting;
  };

  LanePtr Find(const Key& key) const;
  bool HasRoom(Lane& lane, size_t queued);
  bool WouldOvertake(const Lane& lane, const Post& post) const;
  bool MayHaveStream(const LanePtr& lane);
  bool Advance(const LanePtr& lane);

  Watchdog& watchdog_;
  const Start start_;
  uint64_t posts_ = 0;
  size_t queued_ = 0, sweep_at_ = 0;
  std::map<Key, std::weak_ptr<Lane>> lanes_;  // A lane lives as long as it has a job.
  std::map<std::pair<bool, int>, Share> shares_;
  std::set<LanePtr> backlog_;  // Those with a queue, unless they are waiting for a stream.
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_CHANNEL_MESSAGE_QUEUE_H_
