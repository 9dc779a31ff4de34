#include "device/stream/background_work.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>

#include "device/driver/interrupt.h"
#include "device/stream/caller.h"

namespace tenon {
namespace {

struct State {
  std::mutex mutex;
  std::condition_variable queued;
  uint64_t announcements = 0;
  std::map<uint64_t, int> unqueued;  // The device of each.
};

State& state = *new State;

// Messages are announced under it, whatever their device.
constexpr int kImminent = -2;
constexpr std::chrono::seconds kImminentLimit(5);

// Of what has been announced by now. It and its result need the lock.
auto AllAreQueued(int device) {
  return [device, last = state.announcements] {
    return std::ranges::none_of(state.unqueued, [&](const auto& work) {
      return work.first <= last && work.second == device;
    });
  };
}

}  // namespace

std::shared_ptr<void> AnnounceWork(int device) {
  const std::scoped_lock lock(state.mutex);
  const uint64_t number = ++state.announcements;
  state.unqueued.emplace(number, device);
  return {nullptr, [number](void*) {
            const std::scoped_lock lock(state.mutex);
            state.unqueued.erase(number);
            state.queued.notify_all();
          }};
}

void AwaitAnnouncedWork(int device) {
  if (InBackground()) return;
  std::unique_lock lock(state.mutex);
  WaitUntil(state.queued, lock, AllAreQueued(device));
}

std::shared_ptr<void> AnnounceImminentMessage() { return AnnounceWork(kImminent); }

void AwaitImminentMessages() {
  if (InBackground()) return;
  std::unique_lock lock(state.mutex);
  state.queued.wait_for(lock, kImminentLimit, AllAreQueued(kImminent));
}

}  // namespace tenon
