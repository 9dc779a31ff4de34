#include "distributed/health/watchdog.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <utility>

#include "device/driver/interrupt.h"
#include "device/stream/background_work.h"
#include "device/stream/event.h"
#include "device/stream/late_failures.h"
#include "distributed/health/threads.h"

namespace tenon {
namespace {

using namespace std::chrono_literals;
using State = Job::State;

// At a group's end, the time for jobs that nobody has waited for.
constexpr Milliseconds kFlushTimeout = 2s;

}  // namespace

void Watchdog::Watch(const std::shared_ptr<Link>& link) {
  const std::scoped_lock lock(mutex_);
  links_.push_back(link);
}

void Watchdog::Spawn(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tenon::Spawn([self = shared_from_this(), task = std::move(task)]() mutable {
    std::exchange(task, nullptr)();
    const std::scoped_lock lock(self->mutex_);
    --self->tasks_;
    self->changed_.notify_all();
  });
  ++tasks_;
}

void Watchdog::Start(const std::shared_ptr<Job>& job, std::optional<uint64_t> after) {
  std::unique_lock lock(mutex_);
  const bool first = log_.empty();
  job->call.sequence = job->peers.empty() ? ++collectives_ : ++exchanges_;
  job->started_at = Clock::now();
  auto place = pending_.end();
  if (after) {
    const auto later = [&](auto& each) {
      return each->peers.empty() && each->call.sequence > *after;
    };
    place = std::ranges::find_if(pending_, later);
    for (const auto& each : pending_) each->call.sequence += later(each) ? 1 : 0;
    job->call.sequence = *after + 1;
  }
  pending_.insert(place, job);
  log_.Add(job);
  lock.unlock();
  if (first) Spawn([this] { Run(); });
}

void Watchdog::Launched(Job& job, std::shared_ptr<Event> end) {
  if (!end) return End(job);
  std::unique_lock lock(mutex_);
  job.end = std::move(end);
  job.state = State::kLaunched;
  const std::shared_ptr<Job> oldest = pending_.front();
  lock.unlock();
  changed_.notify_all();
  // The thread alone is too slow to free the streams of a quick succession of jobs.
  if (oldest.get() != &job) Poll(*oldest);
  Poll(job);
}

bool Watchdog::Poll(Job& job) {
  if (job.state != State::kLaunched) return job.ended();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Event> end = job.end;
  lock.unlock();
  const auto reached = [&] {
    try {
      return end->Query();
    } catch (const c10::Error&) {
      if (raised_ || ending_) return true;
      throw;
    }
  };
  if (end && !QueryAndHoldFailure(this, reached)) return false;
  End(job);
  return true;
}

void Watchdog::WaitNoThrow(Job& job) {
  PollUntil([&] { return Poll(job) || failed_; });
}

void Watchdog::End(Job& job) {
  // Whoever waited first has taken the driver's report of a failure, so ask the links.
  CheckLinks(job);
  const std::scoped_lock lock(mutex_);
  if (job.ended()) return;
  job.state = failed_ ? State::kFailed : State::kDone;
  job.ended_at = Clock::now();
  if (job.peers.empty()) last_collective_ended_ = job.ended_at;
  job.end.reset();
  job.kept.clear();
  pending_.erase(std::ranges::find(pending_, &job, [](const auto& each) { return each.get(); }));
  changed_.notify_all();
}

void Watchdog::BlockStream(Job& job) {
  if (!TryBlockStream(job)) ThrowIfFailed();
}

bool Watchdog::TryBlockStream(Job& job, std::shared_ptr<void> keep) {
  if (job.state == State::kDone) return true;
  std::unique_lock lock(mutex_);
  WaitUntil(changed_, lock, [&] { return job.state != State::kStarted || failed_; });
  if (job.state == State::kDone) return true;
  if (failed_) return false;
  job.relied_on = true;
  if (keep) job.kept.push_back(std::move(keep));
  job.end->Block(Stream::Current(job.device.index()));
  return true;
}

void Watchdog::Wait(Job& job, std::optional<Milliseconds> limit) {
  if (job.state == State::kDone) return;
  const Clock::time_point start = Clock::now();
  for (;;) {
    std::unique_lock lock(mutex_);
    const auto slice = std::min<std::chrono::nanoseconds>(kWaitSlice, limit.value_or(1h));
    changed_.wait_for(lock, slice, [&] { return job.state != State::kStarted || failed_; });
    const std::shared_ptr<Event> end = job.end;
    lock.unlock();
    try {
      if (end && !failed_ && end->WaitAtMost(slice)) End(job);
    } catch (const c10::Error&) {
      CheckLinks(job);
      if (!failed_) throw;  // Earlier work on the stream has failed.
    }
    if (job.state == State::kDone) return;
    ThrowIfFailed();
    TORCH_CHECK_WITH(DistBackendError, !limit || Clock::now() - start < *limit,
                     Explain(job, c10::str("wait() timed out after ", Seconds(*limit), " s"), 0s));
    ThrowIfInterrupted();
  }
}

void Watchdog::Run() {
  const BackgroundScope background;
  std::unique_lock lock(mutex_);
  while (!closing_.wait_for(lock, kWaitSlice, [&] { return closed_; })) {
    lock.unlock();
    bool collective_ahead = false;
    for (const auto& job : Pending()) {
      if (job->peers.empty() && collective_ahead && !failed_) continue;
      if (Poll(*job)) continue;
      collective_ahead |= job->peers.empty();
      Inspect(*job);
    }
    lock.lock();
  }
}

bool Watchdog::Flush(FlushMode mode) {
  const Clock::time_point deadline = Clock::now() + kFlushTimeout;
  // On host-addressable memory the host waits for results as soon as it uses them. A job that is
  // still pending at the end then seldom has a use, as after Ctrl-C, and Close reports its loss.
  const bool patient = mode == FlushMode::kFull && !UseDriver().host_addressable;
  PollUntil([&] {
    const auto worth_waiting = [&](const auto& job) {
      if (Poll(*job)) return false;
      const std::scoped_lock lock(mutex_);
      return (job->relied_on && patient) || Clock::now() < deadline;
    };
    return std::ranges::none_of(Pending(), worth_waiting) || failed_;
  });
  const auto broken = [](const auto& link) { return link->Failure().has_value(); };
  return !failed_ && Pending().empty() && std::ranges::none_of(Links(), broken);
}

void Watchdog::WaitForPending(Milliseconds limit) {
  const Clock::time_point deadline = Clock::now() + limit;
  std::unique_lock lock(mutex_);
  while (!pending_.empty() && Clock::now() < deadline) {
    changed_.wait_for(lock, 1ms);
    lock.unlock();
    for (const auto& job : Pending()) Poll(*job);
    lock.lock();
  }
}

void Watchdog::Close(const std::string& reason) {
  // What has failed by now is still to be raised. What fails from here on was asked to.
  for (const auto& job : Pending()) Poll(*job);
  ending_ = true;
  const bool loses_a_result = std::ranges::any_of(Pending(), [&](const auto& job) {
    const std::scoped_lock lock(mutex_);
    return job->relied_on && !job->device.is_cpu();
  });
  if (Stop(reason) && loses_a_result && !raised_) HoldFailure(this, failure());
  if (!Pending().empty()) {
    for (const auto& link : Links()) link->Abort(reason);
  }
  WaitForPending(kFlushTimeout);
  std::unique_lock lock(mutex_);
  closed_ = true;
  closing_.notify_all();
  // Bounded, since a task may be the caller, or need the GIL that the caller holds.
  changed_.wait_for(lock, kFlushTimeout, [&] { return tasks_ == 0; });
}

std::vector<CallRecord> Watchdog::Recent() const {
  const std::scoped_lock lock(mutex_);
  return log_.Records();
}

std::vector<std::shared_ptr<Job>> Watchdog::Pending() const {
  const std::scoped_lock lock(mutex_);
  return {pending_.begin(), pending_.end()};
}

std::vector<std::shared_ptr<Link>> Watchdog::Links() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Link>> links;
  for (const auto& weak : links_) {
    if (auto link = weak.lock()) links.push_back(std::move(link));
  }
  return links;
}

}  // namespace tenon
