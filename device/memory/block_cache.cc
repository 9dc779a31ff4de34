#include "device/memory/block_cache.h"

#include <algorithm>
#include <chrono>
#include <tuple>
#include <utility>

#include "device/driver/errors.h"
#include "device/memory/segments.h"
#include "device/stream/stream_table.h"

namespace tenon {
namespace {

using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kSmallestBlock = 512;
// Small blocks have segments of their own, so that a long-lived one cannot pin a large segment.
constexpr size_t kLargestSmallBlock = kMiB;
constexpr size_t kSegmentUnit = 2 * kMiB;
constexpr size_t kSharedSegment = 20 * kMiB;

size_t RoundUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

void Add(StatArray& stat, const Block& block, size_t amount) {
  stat[size_t(StatType::AGGREGATE)].increase(amount);
  stat[size_t(block.small ? StatType::SMALL_POOL : StatType::LARGE_POOL)].increase(amount);
}

void Subtract(StatArray& stat, const Block& block, size_t amount) {
  stat[size_t(StatType::AGGREGATE)].decrease(amount);
  stat[size_t(block.small ? StatType::SMALL_POOL : StatType::LARGE_POOL)].decrease(amount);
}

void AbsorbNext(Block* block) {
  const std::unique_ptr<Block> next(block->next);
  block->bytes += next->bytes;
  block->next = next->next;
  if (block->next != nullptr) block->next->previous = block;
}

// A program may free a block that a second stream still uses, and make the block's own stream wait
// only before it next allocates: FSDP does that with gradients. So no third stream may have the
// block until then. Leased streams do not count, since the core records what it uses on them.
bool OtherStreamsAreIdle(Stream taker) {
  const StreamTable& table = TableOf(taker.device_index());
  for (int slot = 0; slot < kFirstLeased; ++slot) {
    if (slot != taker.id() && table.slots[slot].handle != nullptr &&
        !Stream(c10::Stream(c10::Stream::UNSAFE, taker.device(), slot)).Query()) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool BlockCache::BestFit::operator()(const Block* a, const Block* b) const {
  return std::tuple(a->small, a->stream.id(), a->bytes, a->address) <
         std::tuple(b->small, b->stream.id(), b->bytes, b->address);
}

BlockCache::BlockCache(c10::DeviceIndex device)
    : device_(device),
      info_(FindDriver()->devices[device]),
      unit_(std::max<size_t>(kSmallestBlock, info_.alignment)) {
  stats.max_split_size = -1;
}

Block* BlockCache::Allocate(size_t bytes, Stream stream, Fit fit, Origin origin) {
  if (bytes > info_.total_memory) {
    SetFailure("that is more than the device has");
    return nullptr;
  }
  ReclaimPassedBlocks();
  Block wanted{nullptr, RoundUp(bytes, unit_), stream, bytes <= kLargestSmallBlock};
  Block* block = TakeCached(wanted);
  if (block == nullptr) block = NewSegment(wanted, fit);
  if (block == nullptr) return nullptr;

  // A remainder that no request of this pool could use stays with the block.
  const size_t spare = block->bytes - wanted.bytes;
  if (spare > (block->small ? 0 : kLargestSmallBlock)) {
    auto* rest = new Block{block->address + wanted.bytes, spare, stream, block->small};
    rest->previous = block;
    rest->next = std::exchange(block->next, rest);
    if (rest->next != nullptr) rest->next->previous = rest;
    block->bytes = wanted.bytes;
    Insert(rest);
  }
  block->state = Block::State::kAllocated;
  block->requested = bytes;
  block->origin = std::move(origin);
  Add(stats.allocation, *block, 1);
  Add(stats.allocated_bytes, *block, block->bytes);
  Add(stats.active, *block, 1);
  Add(stats.active_bytes, *block, block->bytes);
  Add(stats.requested_bytes, *block, bytes);
  Note("alloc", block->address, bytes, stream, block->origin);
  return block;
}

Block* BlockCache::TakeCached(Block& wanted) {
  Block* best = nullptr;
  const auto fit = free_.lower_bound(&wanted);
  if (fit != free_.end() && (*fit)->small == wanted.small && (*fit)->stream == wanted.stream) {
    best = *fit;
  } else {
    for (Block* segment : free_segments_) {
      if (segment->small == wanted.small && segment->bytes >= wanted.bytes &&
          (best == nullptr || segment->bytes < best->bytes) && segment->stream.Query()) {
        best = segment;
      }
    }
    if (best != nullptr && !OtherStreamsAreIdle(wanted.stream)) return nullptr;
  }
  if (best != nullptr) {
    Remove(best);
    best->stream = wanted.stream;
  }
  return best;
}

Block* BlockCache::NewSegment(const Block& wanted, Fit fit) {
  const bool shares = !wanted.small && wanted.bytes < kSharedSegment / 2;
  size_t bytes = RoundUp(shares ? kSharedSegment : wanted.bytes, std::max(kSegmentUnit, unit_));
  const size_t largest = info_.max_allocation != 0 ? info_.max_allocation : SIZE_MAX;
  if (fit == Fit::kTight || bytes > largest) bytes = wanted.bytes;
  if (bytes > largest) {
    SetFailure(c10::str("the device's largest allocation is ", largest, " bytes"));
    return nullptr;
  }
  const size_t reserved = stats.reserved_bytes[size_t(StatType::AGGREGATE)].current + bytes;
  if (memory_fraction < 1 && double(reserved) > memory_fraction * double(info_.total_memory)) {
    SetFailure(c10::str("this process may use only ", memory_fraction, " of the device"));
    return nullptr;
  }
  char* address = AllocateSegment(device_, bytes);
  if (address == nullptr) return nullptr;
  auto* block = new Block{address, bytes, wanted.stream, wanted.small};
  segments_.emplace(address, block);
  Add(stats.segment, *block, 1);
  Add(stats.reserved_bytes, *block, bytes);
  ++stats.num_device_alloc;
  Note("segment_alloc", address, bytes, wanted.stream, nullptr);
  return block;
}

void BlockCache::Free(Block* block) {
  Subtract(stats.allocation, *block, 1);
  Subtract(stats.allocated_bytes, *block, block->bytes);
  Note("free_requested", block->address, block->requested, block->stream, block->origin);
  if (block->other_streams.empty()) {
    Reclaim(block);
    return;
  }
  block->state = Block::State::kAwaitingStreams;
  Awaiting awaiting{block, {}};
  for (const Stream stream : std::exchange(block->other_streams, {})) {
    awaiting.events.emplace_back().Record(stream);
  }
  awaiting_.push_back(std::move(awaiting));
}

void BlockCache::ReclaimPassedBlocks() {
  for (auto each = awaiting_.begin(); each != awaiting_.end();) {
    while (!each->events.empty() && each->events.back().Query()) each->events.pop_back();
    if (each->events.empty()) {
      Reclaim(each->block);
      each = awaiting_.erase(each);
    } else {
      ++each;
    }
  }
}

void BlockCache::Reclaim(Block* block) {
  Subtract(stats.active, *block, 1);
  Subtract(stats.active_bytes, *block, block->bytes);
  Subtract(stats.requested_bytes, *block, block->requested);
  Note("free_completed", block->address, block->requested, block->stream, std::move(block->origin));
  block->state = Block::State::kFree;
  block->requested = 0;
  if (block->next != nullptr && block->next->state == Block::State::kFree) {
    Remove(block->next);
    AbsorbNext(block);
  }
  if (block->previous != nullptr && block->previous->state == Block::State::kFree) {
    block = block->previous;
    Remove(block);
    AbsorbNext(block);
  }
  Insert(block);
}

void BlockCache::Insert(Block* block) {
  free_.insert(block);
  if (block->whole_segment()) {
    free_segments_.insert(block);
  } else {
    Add(stats.inactive_split, *block, 1);
    Add(stats.inactive_split_bytes, *block, block->bytes);
  }
}

void BlockCache::Remove(Block* block) {
  free_.erase(block);
  if (block->whole_segment()) {
    free_segments_.erase(block);
  } else {
    Subtract(stats.inactive_split, *block, 1);
    Subtract(stats.inactive_split_bytes, *block, block->bytes);
  }
}

void BlockCache::ReleaseIdleSegments() {
  ReclaimPassedBlocks();
  for (auto each = free_segments_.begin(); each != free_segments_.end();) {
    Block* segment = *each++;
    if (!segment->stream.Query()) continue;
    const std::unique_ptr<Block> owned(segment);
    Remove(segment);
    segments_.erase(segment->address);
    Subtract(stats.segment, *segment, 1);
    Subtract(stats.reserved_bytes, *segment, segment->bytes);
    ++stats.num_device_free;
    Note("segment_free", segment->address, segment->bytes, segment->stream, nullptr);
    ReleaseSegment(segment->address);
  }
}

std::vector<SegmentInfo> BlockCache::Snapshot() const {
  std::vector<SegmentInfo> segments;
  for (const auto& [address, first] : segments_) {
    SegmentInfo& segment = segments.emplace_back();
    segment.device = device_;
    segment.address = reinterpret_cast<size_t>(address);
    segment.stream = reinterpret_cast<void*>(first->stream.id());
    segment.is_large = !first->small;
    for (const Block* block = first; block != nullptr; block = block->next) {
      auto& info = segment.blocks.emplace_back();
      info.size = block->bytes;
      info.requested_size = block->requested;
      info.allocated = block->state == Block::State::kAllocated;
      info.active = block->state != Block::State::kFree;
      info.context_when_allocated = block->origin;
      segment.total_size += info.size;
      segment.requested_size += info.requested_size;
      segment.allocated_size += info.allocated ? info.size : 0;
      segment.active_size += info.active ? info.size : 0;
    }
  }
  return segments;
}

void BlockCache::Note(const char* action, const void* address, size_t bytes, Stream stream,
                      Origin origin) {
  if (history_limit == 0) return;
  while (history.size() >= history_limit) history.pop_front();
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  history.push_back({action, reinterpret_cast<uintptr_t>(address), bytes, stream.id(),
                     std::chrono::duration_cast<std::chrono::microseconds>(now).count(),
                     std::move(origin)});
}

}  // namespace tenon
