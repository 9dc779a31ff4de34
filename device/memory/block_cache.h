// One device's cache of memory. It is not thread-safe, and never waits for the device.
//
// The driver's allocations are segments, which are split into blocks. A segment belongs to one
// stream, so a freed block can be used again at once: whatever touches it next is queued behind its
// last use. A block that other streams used as well stays out until each has passed its free. A
// segment that is wholly free moves to another stream once all the others are idle.
#ifndef TENON_DEVICE_MEMORY_BLOCK_CACHE_H_
#define TENON_DEVICE_MEMORY_BLOCK_CACHE_H_

#include <c10/core/CachingDeviceAllocator.h>

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "device/stream/event.h"
#include "device/stream/stream.h"

namespace tenon {

using MemoryStats = c10::CachingDeviceAllocator::DeviceStats;
using SegmentInfo = c10::CachingDeviceAllocator::SegmentInfo;
// Who asked for a block, while history is being recorded.
using Origin = std::shared_ptr<c10::GatheredContext>;

struct MemoryEvent {
  const char* action;  // As PyTorch's memory viewer names them.
  uintptr_t address;
  size_t bytes;
  c10::StreamId stream;
  int64_t time_us;
  Origin origin;
};

struct Block {
  enum class State { kFree, kAllocated, kAwaitingStreams };

  char* address;
  size_t bytes;
  Stream stream;
  bool small;
  State state = State::kFree;
  size_t requested = 0;
  Block* previous = nullptr;  // Neighbours in the segment.
  Block* next = nullptr;
  std::vector<Stream> other_streams;
  Origin origin;
  Tick allocated = 0;

  bool whole_segment() const { return previous == nullptr && next == nullptr; }
};

class BlockCache {
 public:
  explicit BlockCache(c10::DeviceIndex device);

  // Null if it needs a new segment and cannot have one, with the reason left for TakeFailure. A
  // tight segment has nothing to spare for later requests, so it is the last resort.
  enum class Fit { kRoomy, kTight };
  Block* Allocate(size_t bytes, Stream stream, Fit fit, Origin origin);
  void Free(Block* block);
  // Returns to the driver the free segments that no queued work can touch.
  void ReleaseIdleSegments();

  std::vector<SegmentInfo> Snapshot() const;
  void Note(const char* action, const void* address, size_t bytes, Stream stream, Origin origin);

  MemoryStats stats;
  double memory_fraction = 1;
  size_t history_limit = 0;
  std::deque<MemoryEvent> history;

 private:
  struct BestFit {
    bool operator()(const Block* a, const Block* b) const;
  };
  struct Awaiting {
    Block* block;
    std::vector<Event> events;
  };

  Block* TakeCached(Block& wanted);
  Block* NewSegment(const Block& wanted, Fit fit);
  void Insert(Block* block);
  void Remove(Block* block);
  void Reclaim(Block* block);
  void ReclaimPassedBlocks();

  c10::DeviceIndex device_;
  TenonDeviceInfo info_;
  size_t unit_;
  std::set<Block*, BestFit> free_;
  std::set<Block*> free_segments_;
  std::map<char*, Block*> segments_;  // Each one's first block.
  std::list<Awaiting> awaiting_;
};

}  // namespace tenon

#endif  // TENON_DEVICE_MEMORY_BLOCK_CACHE_H_
