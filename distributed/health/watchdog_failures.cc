// The watchdog's other half: noticing a failure, finding the rank at fault, and keeping the report.
#include <c10/util/Exception.h>

#include <algorithm>
#include <cstdio>
#include <sstream>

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

void Watchdog::AbandonInBackground(Job& job, const std::exception& cause) {
  Abandon(job, cause);
  if (!ending_) OweFailure(job);
}

void Watchdog::OweFailure(const Job& job) {
  const std::scoped_lock lock(mutex_);
  if (job.device.is_cpu() || told_.contains(job.caller.thread)) return;
  AddFailure(failure_, job.caller.thread);
}

std::exception_ptr Watchdog::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void Watchdog::ThrowIfFailed() {
  if (!failed_) return;
  if (!InBackground()) {
    // Collects the failures of the other jobs, which would each interrupt some later wait.
    if (!collected_.exchange(true)) WaitForPending(500ms);
    Acknowledge();
  }
  std::rethrow_exception(failure());
}

void Watchdog::Acknowledge() {
  const std::scoped_lock lock(mutex_);
  told_.insert(Caller::Current().thread);
  if (failure_) AcknowledgeFailure(failure_);
  for (const auto& [stream, end] : lost_) end->AcknowledgeFailures();
}

bool Watchdog::CheckLinks(const Job& job) {
  if (failed_) return true;
  for (const auto& link : Links()) {
    const std::optional<std::string> cause = link->Failure();
    if (!cause) continue;
    const std::scoped_lock lock(explaining_);
    if (failed_) break;
    if (link->checks_calls()) {
      Fail(*cause);
    } else if (link->found_mismatch()) {
      Fail(WithCallName(CallOf(job), *cause));
    } else if (const auto first = store_.FirstFailureWithTimeout()) {
      // A rank announces its own failure before it breaks the link.
      Fail(WithCallName(CallOf(job), *first));
    } else {
      Fail(Explain(job, *cause, store_.group().world > 2 ? kReportTimeout : 0ms));
    }
  }
  return failed_;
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
    failure_ =
        std::make_exception_ptr(c10::DistBackendError({__func__, __FILE__, __LINE__}, message));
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
  const bool late = waited >= job.timeout.value_or(timeout_);
  if (poll && !late) {
    SpawnLocked(
        [this, call = job.call, peers = job.peers, report] { PollStore(call, peers, report); });
    polling_ = job.reported = true;
  }
  lock.unlock();
  if (!late) return;
  const std::scoped_lock explaining(explaining_);
  const double timeout = Seconds(job.timeout.value_or(timeout_));
  if (!failed_) Fail(Explain(job, c10::str("timed out after ", timeout, " s"), 0s));
}

// On a thread of its own, since the store may have stalled. Some transports tell only a dead rank's
// neighbours, and the others learn of it here.
void Watchdog::PollStore(const Call& call, const std::vector<int>& peers, bool report) {
  if (report) store_.ReportProgress(call);
  if (const auto first = store_.FirstFailure()) {
    Fail(WithCallName(call, *first));
  } else if (const auto leaver = FindLeaver(call, peers)) {
    Fail(
        WithCallName(call, c10::str("rank ", *leaver, " has left: it is in reinit_process_group")));
  }
  const std::scoped_lock lock(mutex_);
  polling_ = false;
  next_poll_ = Clock::now() + kPollInterval;
}

// Aborting the transports would be quicker, but would fail a peer that is still finishing a call in
// which this rank has done its part.
void Watchdog::Leave() {
  const int rank = store_.group().rank;
  const std::string note = c10::str(rejoins_.load(), " ", rank, " ", collectives_.load());
  store_.TrySet("left", note);
  if (!Oldest(open_messages_)) store_.TrySet(c10::str("left/", rank), note);
}

std::optional<int> Watchdog::FindLeaver(const Call& call, const std::vector<int>& peers) {
  int rank = 0;
  uint64_t collectives = 0;
  const auto has_left = [&](const std::string& key) {
    std::istringstream note(store_.Find(key).value_or(""));
    uint64_t rejoins = 0;
    return note >> rejoins >> rank >> collectives && rejoins == rejoins_;
  };
  try {
    const auto peer_has_left = [&](int peer) { return has_left(c10::str("left/", peer)); };
    const bool in_vain = peers.empty() ? has_left("left") && collectives < call.sequence
                                       : std::ranges::all_of(peers, peer_has_left);
    return in_vain ? std::optional(rank) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;  // The store may have gone with a dead rank.
  }
}

}  // namespace tenon
