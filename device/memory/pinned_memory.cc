#include "device/memory/pinned_memory.h"

#include <ATen/core/CachingHostAllocator.h>
#include <pthread.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "device/driver/errors.h"
#include "device/memory/settings.h"
#include "device/memory/support/awaited_frees.h"
#include "device/memory/support/cache_bound.h"
#include "device/memory/support/forks.h"
#include "device/memory/support/stream_fence.h"

namespace tenon {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kSlack = size_t{32} << 20;

// Eight sizes to each doubling: blocks are interchangeable, and waste at most an eighth.
size_t BlockSize(size_t bytes) {
  const bool exact = bytes > UseMemorySettings().largest_rounded_pinned;
  const size_t step = exact ? kAlignment : std::max(std::bit_floor(bytes) / 8, kAlignment);
  return (bytes + step - 1) / step * step;
}

void DeletePinned(void* address);

// Each block is an allocation of its own until the cache reaches its bound. Only there does it
// split them, since a loop over many sizes could otherwise neither fit nor settle.
class PinnedCache final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    UseDriver();
    if (bytes == 0) return {nullptr, nullptr, DeletePinned, c10::kCPU};
    bytes = BlockSize(bytes);
    std::unique_lock lock(mutex_);
    Block* block = TakeCached(bytes);
    if (block == nullptr && !HasRoomFor(bytes) && !awaiting_.empty()) {
      AwaitCopies(lock);
      block = TakeCached(bytes);
    }
    if (block == nullptr) block = NewBlock(bytes);
    block->state = State::kAllocated;
    stats_.active_requests.increase(1);
    stats_.active_bytes.increase(bytes);
    bound_.NoteUse(InUse());
    return {block->address, block->address, DeletePinned, c10::kCPU};
  }

  void Free(void* address) {
    if (InBadFork()) return;
    const std::scoped_lock lock(mutex_);
    Block& block = blocks_.at(static_cast<char*>(address));
    block.state = State::kAwaitingStreams;
    stats_.active_requests.decrease(1);
    stats_.active_bytes.decrease(block.bytes);
    try {
      if (block.streams.empty()) {
        Reclaim(&block);
      } else {
        awaiting_.Add(&block, std::exchange(block.streams, {}));
      }
    } catch (const c10::Error&) {
      return;  // This runs in destructors. Losing the block is safe, and reusing it would not be.
    }
  }

  // The lock is held across a fork, so that the child sees which blocks are free.
  void BeforeFork() { mutex_.lock(); }
  void AfterForkInParent() { mutex_.unlock(); }
  void AfterForkInChild() {
    // A driver's own pinned memory is the driver's to share or withhold.
    if (!blocks_.empty() && FindDriver()->runtime.allocate_pinned == nullptr) {
      for (const auto& [address, block] : blocks_) {
        if (block.state != State::kAllocated) DropPages(block.address, block.bytes);
      }
    }
    mutex_.unlock();
  }

  bool Holds(const void* pointer) {
    if (InBadFork()) return false;
    const std::scoped_lock lock(mutex_);
    return Find(pointer) != nullptr;
  }

  bool record_event(void* pointer, void* /*context*/, c10::Stream used_on) override {
    const Stream stream(used_on);
    const std::scoped_lock lock(mutex_);
    Block* block = Find(pointer);
    if (block != nullptr && std::ranges::find(block->streams, stream) == block->streams.end()) {
      block->streams.push_back(stream);
    }
    return block != nullptr;
  }

  void empty_cache() override {
    if (InBadFork()) return;
    const std::scoped_lock lock(mutex_);
    ReleaseIdleBlocks();
    bound_.Reset(InUse());
  }

  at::HostStats get_stats() override {
    const std::scoped_lock lock(mutex_);
    return stats_;
  }

  void reset_accumulated_stats() override { ResetEach(&at::Stat::reset_accumulated); }
  void reset_peak_stats() override { ResetEach(&at::Stat::reset_peak); }
  c10::DeleterFnPtr raw_deleter() const override { return DeletePinned; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  enum class State { kFree, kAllocated, kAwaitingStreams };
  struct Block {
    char* address;
    size_t bytes;
    State state = State::kFree;
    Block* previous = nullptr;  // Neighbours in the allocation.
    Block* next = nullptr;
    size_t awaited = 0;
    std::vector<Stream> streams;

    bool whole() const { return previous == nullptr && next == nullptr; }
  };
  using FreeBlocks = std::map<std::pair<size_t, char*>, Block*>;

  Block* Find(const void* pointer) {
    const auto* byte = static_cast<const char*>(pointer);
    const auto found = blocks_.lower_bound(byte);
    return found != blocks_.end() && byte < found->first + found->second.bytes ? &found->second
                                                                               : nullptr;
  }

  size_t InUse() const { return stats_.active_bytes.current; }

  bool HasRoomFor(size_t bytes) const {
    return stats_.allocated_bytes.current + bytes <= bound_.MostReserved(InUse() + bytes);
  }

  FreeBlocks& ListOf(const Block* block) { return block->whole() ? free_wholes_ : free_parts_; }

  void Insert(Block* block) {
    ListOf(block).emplace(std::pair(block->bytes, block->address), block);
    if (!block->whole()) stranded_ += block->bytes;
  }

  void Remove(Block* block) {
    ListOf(block).erase({block->bytes, block->address});
    if (!block->whole()) stranded_ -= block->bytes;
  }

  static Block* SmallestFit(const FreeBlocks& list, size_t bytes) {
    const auto fit = list.lower_bound({bytes, nullptr});
    return fit != list.end() ? fit->second : nullptr;
  }

  Block* TakeCached(size_t bytes) {
    const auto reclaim = [this](Block* passed) { Reclaim(passed); };
    if (!awaiting_.empty()) awaiting_.CollectSome(reclaim);
    const auto fit = free_wholes_.lower_bound({bytes, nullptr});
    if (fit != free_wholes_.end() && fit->first.first == bytes) {
      return free_wholes_.extract(fit).mapped();
    }
    awaiting_.CollectAll(reclaim);
    Block* block = ChooseFree(bytes);
    if (block == nullptr) return nullptr;
    Remove(block);
    if (block->bytes > bytes) {
      char* end = block->address + bytes;
      Block& rest = blocks_.emplace(end, Block{end, block->bytes - bytes}).first->second;
      rest.previous = block;
      rest.next = std::exchange(block->next, &rest);
      if (rest.next != nullptr) rest.next->previous = &rest;
      block->bytes = bytes;
      Insert(&rest);
    }
    return block;
  }

  Block* ChooseFree(size_t bytes) const {
    Block* whole = SmallestFit(free_wholes_, bytes);
    if (whole != nullptr && whole->bytes == bytes) return whole;
    if (Block* part = SmallestFit(free_parts_, bytes)) return part;
    if (whole == nullptr || HasRoomFor(bytes)) return nullptr;
    return bound_.MaySplit(bytes, whole->bytes - bytes, stranded_) ? whole : nullptr;
  }

  void AwaitCopies(std::unique_lock<std::mutex>& lock) {
    if (fence_ == nullptr || fence_->Passed()) {
      std::vector<Stream> streams = awaiting_.Streams();
      std::erase_if(streams, IsLeased);
      fence_ = std::make_shared<StreamFence>(streams);
    }
    const auto fence = fence_;
    lock.unlock();
    fence->Await();
    lock.lock();
  }

  static TenonStatus AllocateBytes(size_t bytes, void*& address) {
    const Driver& driver = UseDriver();
    if (driver.runtime.allocate_pinned != nullptr) {
      return driver.runtime.allocate_pinned(driver.context, bytes, &address);
    }
    address = std::aligned_alloc(kAlignment, bytes);
    if (address != nullptr) return TENON_OK;
    SetFailure("the host is out of memory");
    return TENON_OUT_OF_MEMORY;
  }

  Block* NewBlock(size_t bytes) {
    if (!HasRoomFor(bytes) && SmallestFit(free_wholes_, bytes) != nullptr) {
      bound_.NoteRefusal(bytes, InUse());
    }
    while (!HasRoomFor(bytes) && !free_wholes_.empty()) ReleaseSmallest();
    void* address = nullptr;
    TenonStatus status = AllocateBytes(bytes, address);
    if (status == TENON_OUT_OF_MEMORY) {
      ReleaseIdleBlocks();
      status = AllocateBytes(bytes, address);
    }
    Check(status, c10::str("Allocating ", bytes, " bytes of pinned memory"));
    stats_.allocations.increase(1);
    stats_.allocated_bytes.increase(bytes);
    char* first = static_cast<char*>(address);
    return &blocks_.emplace(first, Block{first, bytes}).first->second;
  }

  void AbsorbNext(Block* block) {
    const Block* next = block->next;
    block->bytes += next->bytes;
    block->next = next->next;
    if (block->next != nullptr) block->next->previous = block;
    blocks_.erase(next->address);
  }

  void Reclaim(Block* block) {
    block->state = State::kFree;
    if (block->next != nullptr && block->next->state == State::kFree) {
      Remove(block->next);
      AbsorbNext(block);
    }
    if (block->previous != nullptr && block->previous->state == State::kFree) {
      block = block->previous;
      Remove(block);
      AbsorbNext(block);
    }
    if (block->whole() && block->bytes > UseMemorySettings().largest_cached_pinned) {
      Release(block);
    } else {
      Insert(block);
    }
  }

  void ReleaseSmallest() { Release(free_wholes_.extract(free_wholes_.begin()).mapped()); }

  void Release(const Block* block) {
    char* address = block->address;
    const size_t bytes = block->bytes;
    blocks_.erase(address);
    stats_.allocations.decrease(1);
    stats_.allocated_bytes.decrease(bytes);
    const Driver& driver = UseDriver();
    if (driver.runtime.allocate_pinned == nullptr) {
      DropPages(address, bytes);  // The C heap would keep them.
      std::free(address);
    } else {
      Check(driver.runtime.release_pinned(driver.context, address), "Freeing pinned memory");
    }
  }

  void ReleaseIdleBlocks() {
    awaiting_.CollectAll([this](Block* passed) { Reclaim(passed); });
    while (!free_wholes_.empty()) ReleaseSmallest();
  }

  void ResetEach(void (at::Stat::*reset)()) {
    const std::scoped_lock lock(mutex_);
    for (at::Stat* stat : {&stats_.active_requests, &stats_.active_bytes, &stats_.allocations,
                           &stats_.allocated_bytes}) {
      (stat->*reset)();
    }
  }

  std::mutex mutex_;
  // Descending, so that lower_bound finds the last block at or before a pointer.
  std::map<const char*, Block, std::greater<>> blocks_;
  FreeBlocks free_wholes_, free_parts_;
  size_t stranded_ = 0;  // The bytes of the free parts.
  AwaitedFrees<Block> awaiting_;
  std::shared_ptr<const StreamFence> fence_;
  CacheBound bound_{kSlack};
  at::HostStats stats_;
};

PinnedCache& Cache() {
  static PinnedCache* const cache = [] {
    auto* made = new PinnedCache;
    at::setHostAllocator(kTenon, made);
    pthread_atfork([] { Cache().BeforeFork(); }, [] { Cache().AfterForkInParent(); },
                   [] { Cache().AfterForkInChild(); });
    return made;
  }();
  return *cache;
}

void DeletePinned(void* address) { Cache().Free(address); }

}  // namespace

c10::Allocator* PinnedAllocator() { return &Cache(); }

bool IsPinned(const void* pointer) { return Cache().Holds(pointer); }

bool RecordPinnedUse(const void* pointer, Stream stream) {
  return Cache().record_event(const_cast<void*>(pointer), nullptr, stream);
}

}  // namespace tenon
