#include "device/memory/pinned_memory.h"

#include <ATen/core/CachingHostAllocator.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <functional>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "device/driver/errors.h"
#include "device/stream/event.h"

namespace tenon {
namespace {

constexpr size_t kAlignment = 64;

// Eight sizes to each doubling: blocks are interchangeable, and waste at most an eighth.
size_t BlockSize(size_t bytes) {
  const size_t step = std::max(std::bit_floor(bytes) / 8, kAlignment);
  return (bytes + step - 1) / step * step;
}

void DeletePinned(void* address);

class PinnedCache final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const Driver& driver = UseDriver();
    if (bytes == 0) return {nullptr, nullptr, DeletePinned, c10::kCPU};
    bytes = BlockSize(bytes);
    const std::scoped_lock lock(mutex_);
    void* address = TakeCached(bytes);
    if (address == nullptr) {
      TenonStatus status = NewBlock(driver, bytes, address);
      if (status == TENON_OUT_OF_MEMORY) {
        ReleaseIdleBlocks();
        status = NewBlock(driver, bytes, address);
      }
      Check(status, c10::str("Allocating ", bytes, " bytes of pinned memory"));
    }
    stats_.active_requests.increase(1);
    stats_.active_bytes.increase(bytes);
    return {address, address, DeletePinned, c10::kCPU};
  }

  void Free(void* address) {
    if (InBadFork()) return;
    const std::scoped_lock lock(mutex_);
    Block& block = blocks_.at(static_cast<char*>(address));
    stats_.active_requests.decrease(1);
    stats_.active_bytes.decrease(block.bytes);
    try {
      for (const Stream stream : std::exchange(block.streams, {})) {
        block.events.emplace_back().Record(stream);
      }
    } catch (const c10::Error&) {
      return;  // This runs in destructors. Losing the block is safe, and reusing it would not be.
    }
    free_.emplace(block.bytes, static_cast<char*>(address));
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
  struct Block {
    size_t bytes;
    std::vector<Stream> streams;
    std::vector<Event> events;

    bool Idle() {
      while (!events.empty() && events.back().Query()) events.pop_back();
      return events.empty();
    }
  };

  Block* Find(const void* pointer) {
    const auto* byte = static_cast<const char*>(pointer);
    const auto found = blocks_.lower_bound(byte);
    return found != blocks_.end() && byte < found->first + found->second.bytes ? &found->second
                                                                               : nullptr;
  }

  void* TakeCached(size_t bytes) {
    for (auto [each, end] = free_.equal_range(bytes); each != end; ++each) {
      if (blocks_.at(each->second).Idle()) return free_.extract(each).mapped();
    }
    return nullptr;
  }

  TenonStatus NewBlock(const Driver& driver, size_t bytes, void*& address) {
    if (driver.runtime.allocate_pinned != nullptr) {
      const TenonStatus status = driver.runtime.allocate_pinned(driver.context, bytes, &address);
      if (status != TENON_OK) return status;
    } else if (address = std::aligned_alloc(kAlignment, bytes); address == nullptr) {
      SetFailure("the host is out of memory");
      return TENON_OUT_OF_MEMORY;
    }
    blocks_.emplace(static_cast<char*>(address), Block{bytes});
    stats_.allocations.increase(1);
    stats_.allocated_bytes.increase(bytes);
    return TENON_OK;
  }

  void ReleaseIdleBlocks() {
    for (auto each = free_.begin(); each != free_.end();) {
      const auto [bytes, address] = *each;
      if (!blocks_.at(address).Idle()) {
        ++each;
        continue;
      }
      each = free_.erase(each);
      blocks_.erase(address);
      stats_.allocations.decrease(1);
      stats_.allocated_bytes.decrease(bytes);
      const Driver& driver = UseDriver();
      if (driver.runtime.allocate_pinned == nullptr) {
        std::free(address);
      } else {
        Check(driver.runtime.release_pinned(driver.context, address), "Freeing pinned memory");
      }
    }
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
  std::multimap<size_t, char*> free_;
  at::HostStats stats_;
};

PinnedCache& Cache() {
  static PinnedCache* const cache = [] {
    auto* made = new PinnedCache;
    at::setHostAllocator(kTenon, made);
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
