#include "distributed/channel/message_queue.h"

#include <algorithm>

namespace tenon {
namespace {

// What the driver holds of one lane.
constexpr size_t kWindow = 32;
constexpr size_t kStreamsForPeer = 128;

}  // namespace

struct Lane {
  bool is_send;
  int tag, peer;
  std::deque<std::shared_ptr<Post>> queued;
  std::deque<std::weak_ptr<Job>> started;
  LeasedStreams streams;
  bool has_share = false, waits_for_share = false, hurried = false;
};

MessageQueue::LanePtr MessageQueue::Find(const Key& key) const {
  const auto found = lanes_.find(key);
  return found != lanes_.end() ? found->second.lock() : nullptr;
}

bool MessageQueue::HasRoom(Lane& lane, size_t queued) {
  while (!lane.started.empty()) {
    const std::shared_ptr<Job> oldest = lane.started.front().lock();
    if (oldest && !watchdog_.Poll(*oldest)) break;
    lane.started.pop_front();
  }
  return lane.started.size() + queued < kWindow;
}

bool MessageQueue::IsCrowded(const Message& message) {
  const LanePtr from_any = Find({message.is_send, message.tag, TENON_ANY_SOURCE});
  if (from_any && !from_any->queued.empty()) return true;
  const LanePtr lane = Find({message.is_send, message.tag, message.peer});
  return lane && (lane->waits_for_share || !HasRoom(*lane, lane->queued.size()));
}

void MessageQueue::Add(const std::shared_ptr<Post>& post) {
  if (lanes_.size() > sweep_at_) {
    std::erase_if(lanes_, [](const auto& entry) { return entry.second.expired(); });
    sweep_at_ = 2 * lanes_.size() + 64;
  }
  post->number = ++posts_;
  for (const Message& message : post->messages) {
    const Key key(message.is_send, message.tag, message.peer);
    LanePtr lane = Find(key);
    if (!lane)
      lanes_[key] = lane = std::make_shared<Lane>(message.is_send, message.tag, message.peer);
    if (!lane->queued.empty() && lane->queued.back() == post) continue;
    lane->queued.push_back(post);
    if (!lane->waits_for_share) backlog_.insert(lane);
    post->lanes.push_back(std::move(lane));
  }
  ++queued_;
}

// A receive from any source takes its place in the order of every peer's.
bool MessageQueue::WouldOvertake(const Lane& lane, const Post& post) const {
  if (lane.is_send) return false;
  const bool from_any = lane.peer == TENON_ANY_SOURCE;
  const auto last = lanes_.upper_bound({false, lane.tag, from_any ? INT32_MAX : TENON_ANY_SOURCE});
  return std::any_of(
      lanes_.lower_bound({false, lane.tag, TENON_ANY_SOURCE}), last, [&](auto& each) {
        const LanePtr other = each.second.lock();
        return other && !other->queued.empty() && other->queued.front()->number < post.number;
      });
}

bool MessageQueue::MayHaveStream(const LanePtr& lane) {
  if (lane->has_share) return true;
  Share& share = shares_[{lane->is_send, lane->peer}];
  if (share.waiting.empty()) share.holders.remove_if([](auto& each) { return each.expired(); });
  if (share.holders.size() >= kStreamsForPeer && !lane->hurried) {
    if (!std::exchange(lane->waits_for_share, true)) share.waiting.push_back(lane);
    backlog_.erase(lane);
    return false;
  }
  share.holders.push_back(lane);
  lane->waits_for_share = false;
  return lane->has_share = true;
}

bool MessageQueue::TryStart(const std::shared_ptr<Post>& post) {
  const auto is_next = [&](const LanePtr& lane) {
    return lane->queued.front() == post && HasRoom(*lane, 0) && !WouldOvertake(*lane, *post);
  };
  if (!post->cleared || !std::ranges::all_of(post->lanes, is_next)) return false;
  // On one of its lanes' streams, a batch would make its other messages wait for that lane.
  const bool alone = post->lanes.size() == 1;
  if (alone && !MayHaveStream(post->lanes[0])) return false;
  const auto streams =
      alone ? std::shared_ptr<LeasedStreams>(post->lanes[0], &post->lanes[0]->streams)
            : std::make_shared<LeasedStreams>();
  if (streams->empty() && StreamLease::Available(post->job->device.index()) < kSpareStreams) {
    return false;
  }
  // The job has not been launched, so nothing else touches this.
  post->job->kept.assign(post->lanes.begin(), post->lanes.end());
  post->job->kept.push_back(streams);
  if (!start_(post, *streams)) return false;
  --queued_;
  for (const LanePtr& lane : std::exchange(post->lanes, {})) {
    lane->queued.pop_front();
    lane->started.push_back(post->job);
    if (lane->queued.empty()) {
      backlog_.erase(lane);
    } else {
      backlog_.insert(lane);
    }
  }
  return true;
}

bool MessageQueue::Advance(const LanePtr& lane) {
  bool moved = false;
  while (!lane->queued.empty() && TryStart(std::shared_ptr(lane->queued.front()))) moved = true;
  return moved;
}

bool MessageQueue::Advance() {
  bool moved = false;
  for (const LanePtr& lane : std::vector(backlog_.begin(), backlog_.end())) moved |= Advance(lane);
  for (auto& [key, share] : shares_) {
    if (share.waiting.empty()) continue;
    share.holders.remove_if([&](const std::weak_ptr<Lane>& holder) {
      if (const LanePtr lane = holder.lock()) HasRoom(*lane, 0);
      return holder.expired();
    });
    while (!share.waiting.empty() &&
           (share.holders.size() < kStreamsForPeer || !share.waiting.front()->waits_for_share)) {
      const LanePtr lane = std::move(share.waiting.front());
      share.waiting.pop_front();
      if (!std::exchange(lane->waits_for_share, false) || lane->queued.empty()) continue;
      backlog_.insert(lane);
      moved |= Advance(lane);
    }
  }
  return moved;
}

void MessageQueue::Hurry(const Post& post) {
  for (const LanePtr& lane : post.lanes) {
    lane->hurried = true;
    backlog_.insert(lane);
  }
}

bool MessageQueue::HoldsUpMore(const Post& post) const {
  const auto is_batch = [](const std::shared_ptr<Post>& each) { return each->messages.size() > 1; };
  return std::ranges::any_of(post.lanes, [&](const LanePtr& lane) {
    const LanePtr from_any = Find({lane->is_send, lane->tag, TENON_ANY_SOURCE});
    return lane->hurried || (from_any && !from_any->queued.empty()) ||
           std::ranges::any_of(lane->queued, is_batch);
  });
}

std::vector<std::shared_ptr<Post>> MessageQueue::Clear() {
  std::vector<std::shared_ptr<Post>> posts;
  for (const auto& [key, weak] : std::exchange(lanes_, {})) {
    const LanePtr lane = weak.lock();
    if (!lane) continue;
    for (const auto& post : std::exchange(lane->queued, {})) {
      if (post->lanes[0] == lane) posts.push_back(post);
    }
  }
  for (const auto& post : posts) post->lanes.clear();
  shares_.clear();
  backlog_.clear();
  queued_ = 0;
  return posts;
}

}  // namespace tenon
