// Blocks that have been freed, but that streams may still be using. It is not thread-safe.
//
// A stream passes its events in order, so each stream has a queue and only the front is polled. The
// cost of an allocation then does not depend on how many blocks are waiting.
#ifndef TENON_DEVICE_MEMORY_SUPPORT_AWAITED_FREES_H_
#define TENON_DEVICE_MEMORY_SUPPORT_AWAITED_FREES_H_

#include <algorithm>
#include <cstddef>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "device/stream/event.h"
#include "device/stream/stream.h"

namespace tenon {

// A Block has a count `awaited`, of the streams that have yet to pass its free.
template <typename Block>
class AwaitedFrees {
 public:
  bool empty() const { return queues_.empty(); }

  // If this throws, the block never comes back.
  void Add(Block* block, const std::vector<Stream>& streams) {
    block->awaited = streams.size();
    for (const Stream stream : streams) {
      Event event;
      event.Record(stream);
      queues_[{stream.device_index(), stream.id()}].emplace_back(std::move(event), block);
    }
  }

  // Each calls `reclaim` with the blocks that all their streams have passed. The first is for every
  // allocation, and takes a few streams in turn: each pending message may have a stream of its own.
  void CollectSome(const auto& reclaim) { Collect(kStreamsPerTurn, reclaim); }
  void CollectAll(const auto& reclaim) { Collect(queues_.size(), reclaim); }

  std::vector<Stream> Streams() const {
    std::vector<Stream> streams;
    streams.reserve(queues_.size());
    for (const auto& [key, queue] : queues_) {
      streams.emplace_back(c10::Stream(c10::Stream::UNSAFE, {kTenon, key.first}, key.second));
    }
    return streams;
  }

 private:
  using Key = std::pair<c10::DeviceIndex, c10::StreamId>;
  static constexpr size_t kStreamsPerTurn = 8;

  void Collect(size_t streams, const auto& reclaim) {
    for (streams = std::min(streams, queues_.size()); streams > 0; --streams) {
      auto each = queues_.upper_bound(last_polled_);
      if (each == queues_.end()) each = queues_.begin();
      last_polled_ = each->first;
      auto& queue = each->second;
      while (!queue.empty() && queue.front().first.Query()) {
        Block* block = queue.front().second;
        queue.pop_front();
        if (--block->awaited == 0) reclaim(block);
      }
      if (queue.empty()) queues_.erase(each);
    }
  }

  std::map<Key, std::deque<std::pair<Event, Block*>>> queues_;
  Key last_polled_;
};

}  // namespace tenon

#endif  // TENON_DEVICE_MEMORY_SUPPORT_AWAITED_FREES_H_
