// The watchdog's other half: noticing a failure, finding the rank at fault, and keeping the report.
#include <c10/util/Exception.h>

#include <algorithm>
#include <cstdio>

#include "device/driver/errors.h"
#include "device/stream/late_failures.h"
#include "distributed/health/watchdog.h"

namespace tenon {
namespace {

using namespace std::chrono_literals;

// A collective that takes this long is reported in the store.
constexpr Milliseconds kSlow = 250ms;
// While a job is slow, how often the store is asked whether another rank has failed.
constexpr Milliseconds kPollInterval = 400ms;
// After a failure, the time for the living ranks to report.
constexpr Milliseconds kReportTimeout = 800ms;

}  // namespace

void Watchdog::Abandon(Job& job, const std::exception& cause) {
  CheckLinks(job);
  const std::string text = MessageOf(cause);
  Fail(WithCallName(CallOf(job), text.starts_with("KeyboardInterrupt") ? "interrupted" : text));
  End(job);
}

void Watchdog::RaiseAtNextWait() {
  if (raised_ || ending_) return;
  HoldFailure(this, failure());
  if (raised_) DropHeldFailure(this);
}

std::exception_ptr Watchdog::failure() const {
  const std::scoped_lock lock(mutex_);
  if (!failed_) return nullptr;
  return std::make_exception_ptr(c10::DistBackendError({__func__, __FILE__, __LINE__}, failure_));
}

void Watchdog::ThrowIfFailed() {
  if (!failed_) return;
  // Collects the failures of the other jobs, which would each interrupt some later wait.
  if (!raised_.exchange(true)) WaitForPending(500ms);
  DropHeldFailure(this);
  std::rethrow_exception(failure());
}

void Watchdog::Acknowledge() {
  raised_ = true;
  DropHeldFailure(this);
}

void Watchdog::CheckLinks(const Job& job) {
  if (failed_) return;
  for (const auto& link : Links()) {
    const std::optional<std::string> cause = link->Failure();
    if (!cause) continue;
    const std::scoped_lock lock(explaining_);
    if (failed_) return;
    if (link->checks_calls()) return Fail(*cause);
    // A rank announces its own failure before it breaks the link.
    if (const auto first = store_.FirstFailureWithTimeout())
      return Fail(WithCallName(CallOf(job), *first));
    return Fail(Explain(job, *cause, store_.group().world > 2 ? kReportTimeout : 0ms));
  }
}

std::string Watchdog::Explain(const Job& job, const std::string& cause, Milliseconds timeout) {
  const Call call = CallOf(job);
  const std::string ranks = job.peers.empty() ? store_.FindMissingRanks(call, timeout)
                                              : "waiting for " + NameRanks(job.peers);
  return WithCallName(call, ranks + ": " + cause);
}

std::string Watchdog::WithCallName(const Call& call, const std::string& cause) const {
  return c10::str(call.Title(), " on group ", store_.group().name, ": ", cause);
}

// A job that waits for its turn may be renumbered.
Call Watchdog::CallOf(const Job& job) const {
  const std::scoped_lock lock(mutex_);
  return job.call;
}

bool Watchdog::Stop(const std::string& message) {
  {
    const std::scoped_lock lock(mutex_);
    if (failed_) return false;
    failure_ = message;
    failed_ = true;
  }
  changed_.notify_all();
  return true;
}

void Watchdog::Fail(const std::string& message) {
  const std::scoped_lock lock(explaining_);
  if (failed_) return;
  // Before anyone can learn of the failure, and exit.
  const std::string dump =
      c10::str("[tenon] Rank ", store_.group().rank, ": ", message,
               "\n[tenon] Its recent calls on that group, oldest first:\n", FormatCalls(Recent()));
  std::fputs(dump.c_str(), stderr);
  store_.AnnounceFailure(message);
  if (!Stop(message)) return;
  for (const auto& link : Links()) link->Abort(message);
}

void Watchdog::Inspect(Job& job) {
  CheckLinks(job);
  std::unique_lock lock(mutex_);
  if (failed_ || job.ended()) return;
  const bool collective = job.peers.empty();
  const auto waited = Clock::now() - (collective ? std::max(job.started_at, last_collective_ended_)
                                                 : job.started_at);
  const bool report = collective && !job.reported;
  // A report need not wait for the interval, but only one poll is under way at a time.
  const bool poll = waited > kSlow && !polling_ && (report || Clock::now() >= next_poll_);
  polling_ |= poll;
  job.reported |= poll;
  lock.unlock();
  if (poll) Spawn([this, call = CallOf(job), report] { PollStore(call, report); });
  const Milliseconds timeout = job.timeout.value_or(timeout_);
  if (waited < timeout) return;
  const std::scoped_lock explaining(explaining_);
  if (!failed_) Fail(Explain(job, c10::str("timed out after ", Seconds(timeout), " s"), 0s));
}

// On a thread of its own, since the store may have stalled. Some transports tell only a dead rank's
// neighbours, and the others learn of it here.
void Watchdog::PollStore(const Call& call, bool report) {
  if (report) store_.ReportProgress(call);
  if (const auto first = store_.FirstFailure()) Fail(WithCallName(call, *first));
  const std::scoped_lock lock(mutex_);
  polling_ = false;
  next_poll_ = Clock::now() + kPollInterval;
}

}  // namespace tenon
