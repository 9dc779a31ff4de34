#include "device/stream/late_failures.h"

#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "device/driver/errors.h"
#include "device/stream/background_work.h"

namespace tenon {
namespace {

struct State {
  std::mutex mutex;
  std::map<const void*, std::exception_ptr> held;
  // False lets a wait skip the lock: nothing is held, or about to be.
  std::atomic<bool> may_hold = false;
};

State& state = *new State;

void ThrowHeldFailure() {
  if (!state.may_hold || InBackground()) return;
  const std::scoped_lock lock(state.mutex);
  if (state.held.empty()) return;
  const std::exception_ptr failure = state.held.extract(state.held.begin()).mapped();
  state.may_hold = !state.held.empty();
  std::rethrow_exception(failure);
}

}  // namespace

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

bool WaitFinished(TenonStatus status, const char* doing) {
  if (status == TENON_PENDING) return false;
  Check(status, doing);
  ThrowHeldFailure();
  return true;
}

}  // namespace tenon
