#include "drivers/host/runtime/stream.h"

#include <algorithm>
#include <utility>

namespace tenon::host {
namespace {

bool WaitForAll(const TenonCore* core, const Completions& completions, int64_t timeout_ns) {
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
  // Only now, because the caller takes a report to mean that all this work has ended.
  const Completion* failed = nullptr;
  for (const auto& completion : completions) {
    if (completion->ClaimFailure() && failed == nullptr) failed = completion.get();
  }
  if (failed != nullptr) throw Error(*failed->failure());
  return true;
}

}  // namespace

Clock::time_point Deadline(Clock::time_point start, int64_t timeout_ns) {
  const std::chrono::nanoseconds timeout(timeout_ns);
  if (timeout_ns < 0 || timeout >= Clock::time_point::max() - start) {
    return Clock::time_point::max();
  }
  return start + timeout;
}

void Completion::Finish(std::optional<Error> failure) {
  const std::lock_guard lock(mutex_);
  failure_ = std::move(failure);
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
    if (const std::optional<Error>& failure = completion->failure()) {
      throw Error(failure->status(), "earlier work on its stream failed: ", failure->what());
    }
    return true;
  });
}

void Stream::DropSettled() {
  std::erase_if(pending_, [](const auto& completion) { return completion->Settled(); });
  idle_.store(pending_.empty(), std::memory_order_release);
}

Completions Stream::Pending() {
  if (idle()) return {};
  const std::lock_guard lock(mutex_);
  DropSettled();
  return pending_;
}

void Stream::Add(const Completions& completions) {
  if (completions.empty()) return;
  const std::lock_guard lock(mutex_);
  for (const auto& added : completions) {
    if (added->Settled()) continue;
    const auto same = std::ranges::find_if(
        pending_, [&](const auto& held) { return held->lane() == added->lane(); });
    if (same == pending_.end()) {
      pending_.push_back(added);
    } else if ((*same)->position() < added->position()) {
      *same = added;
    }
  }
  DropSettled();
}

bool Stream::Wait(const TenonCore* core, int64_t timeout_ns) {
  return WaitForAll(core, Pending(), timeout_ns);
}

void Event::Record(Stream& stream) {
  Completions pending = stream.Pending();
  const std::lock_guard lock(mutex_);
  pending_ = std::move(pending);
  if (timed_) recorded_at_ = Clock::now();
}

Completions Event::Pending() {
  const std::lock_guard lock(mutex_);
  return pending_;
}

bool Event::Wait(const TenonCore* core, int64_t timeout_ns) {
  return WaitForAll(core, Pending(), timeout_ns);
}

Clock::time_point Event::ReachedAt() {
  const std::lock_guard lock(mutex_);
  if (!recorded_at_) throw Error(TENON_INVALID, "both events must be timed, and recorded");
  Clock::time_point time = *recorded_at_;
  for (const auto& completion : pending_) {
    if (!completion->done()) throw Error(TENON_INVALID, "both events must have completed");
    time = std::max(time, completion->finished_at());
  }
  return time;
}

}  // namespace tenon::host
