#include "device/stream/background_work.h"

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <utility>

#include "device/driver/interrupt.h"

namespace tenon {
namespace {

struct State {
  std::mutex mutex;
  std::condition_variable queued;
  uint64_t announcements = 0;
  std::map<uint64_t, int> unqueued;  // The device of each.
};

State& state = *new State;
thread_local bool in_background = false;

}  // namespace

BackgroundScope::BackgroundScope() : outer_(std::exchange(in_background, true)) {}
BackgroundScope::~BackgroundScope() { in_background = outer_; }

bool InBackground() { return in_background; }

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
  if (in_background) return;
  std::unique_lock lock(state.mutex);
  const auto awaited = [device, last = state.announcements](const auto& work) {
    return work.first <= last && work.second == device;
  };
  WaitUntil(state.queued, lock, [&] { return std::ranges::none_of(state.unqueued, awaited); });
}

}  // namespace tenon
