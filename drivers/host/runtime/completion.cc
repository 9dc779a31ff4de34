#include "drivers/host/runtime/completion.h"

#include <algorithm>
#include <utility>

namespace tenon::host {

Clock::time_point Deadline(Clock::time_point start, int64_t timeout_ns) {
  const std::chrono::nanoseconds timeout(timeout_ns);
  if (timeout_ns < 0 || timeout >= Clock::time_point::max() - start) {
    return Clock::time_point::max();
  }
  return start + timeout;
}

void Completion::Finish(const std::optional<Error>& failure) {
  const std::lock_guard lock(mutex_);
  if (failure) failure_ = std::make_shared<drivers::LateFailure>(*failure);
  finished_at_ = Clock::now();
  done_.store(true, std::memory_order_release);
  finished_.notify_all();
  for (const auto& listener : std::exchange(listeners_, {})) listener();
}

void Completion::OnFinish(std::function<void()> listener) {
  const std::lock_guard lock(mutex_);
  if (!done()) listeners_.push_back(std::move(listener));
}

bool Completion::WaitUntil(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return finished_.wait_until(lock, deadline, [this] { return done(); });
}

bool MayFollow(const Completions& earlier) {
  return std::ranges::all_of(earlier, [](const auto& completion) {
    if (!completion->done()) return false;
    if (completion->failure()) {
      const Error& cause = completion->failure()->error();
      throw Error(cause.status(), "earlier work on its stream failed: ", cause.what());
    }
    return true;
  });
}

bool WaitForEnd(const TenonCore* core, const Completions& completions, int64_t timeout_ns) {
  if (completions.empty()) return true;
  const Clock::time_point deadline = Deadline(Clock::now(), timeout_ns);
  for (const auto& completion : completions) {
    while (!completion->done()) {
      const Clock::time_point now = Clock::now();
      if (now >= deadline) return false;
      if (completion->WaitUntil(std::min(deadline, now + kPollInterval))) break;
      if (core->interrupted()) {
        throw Error(TENON_INTERRUPTED, "interrupted while waiting for a collective");
      }
    }
  }
  return true;
}

bool WaitForAll(const TenonCore* core, const Completions& completions, int64_t timeout_ns) {
  if (!WaitForEnd(core, completions, timeout_ns)) return false;
  drivers::LateFailures failures;
  for (const auto& completion : completions) {
    if (completion->failure()) failures.push_back(completion->failure());
  }
  drivers::ReportFirst(failures);
  return true;
}

}  // namespace tenon::host
