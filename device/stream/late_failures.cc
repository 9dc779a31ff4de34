#include "device/stream/late_failures.h"

#include <algorithm>
#include <atomic>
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
  std::map<const void*, std::exception_ptr> held;
  // False lets a wait skip the lock: nothing is held, or about to be.
  std::atomic<bool> may_hold = false;
};

State& state = *new State;
thread_local bool in_background = false;

}  // namespace

BackgroundScope::BackgroundScope() : outer_(std::exchange(in_background, true)) {}
BackgroundScope::~BackgroundScope() { in_background = outer_; }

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
  while (!state.queued.wait_for(lock, kWaitSlice,
                                [&] { return std::ranges::none_of(state.unqueued, awaited); })) {
    lock.unlock();
    ThrowIfInterrupted();
    lock.lock();
  }
}

bool QueryAndHoldFailure(const void* owner, const std::function<bool()>& query) {
  const BackgroundScope background;
  const std::scoped_lock lock(state.mutex);
  state.may_hold = true;
  bool answer = true;
  try {
    answer = query();
  } catch (const std::exception&) {
    state.held.emplace(owner, std::current_exception());
  }
  state.may_hold = !state.held.empty();
  return answer;
}

void HoldFailure(const void* owner, std::exception_ptr failure) {
  const std::scoped_lock lock(state.mutex);
  state.held.emplace(owner, std::move(failure));
  state.may_hold = true;
}

void DropHeldFailure(const void* owner) {
  const std::scoped_lock lock(state.mutex);
  state.held.erase(owner);
  state.may_hold = !state.held.empty();
}

void ThrowHeldFailure() {
  if (!state.may_hold || in_background) return;
  const std::scoped_lock lock(state.mutex);
  if (state.held.empty()) return;
  const std::exception_ptr failure = state.held.extract(state.held.begin()).mapped();
  state.may_hold = !state.held.empty();
  std::rethrow_exception(failure);
}

}  // namespace tenon
