#include "distributed/health/watchdog.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "device/driver/interrupt.h"
#include "device/stream/late_failures.h"
#include "distributed/health/threads.h"

namespace tenon {
namespace {

using namespace std::chrono_literals;
using State = Job::State;

constexpr size_t kRemembered = 64;
// A collective that takes this long is reported on the board.
constexpr Milliseconds kSlow = 250ms;
// While a job is slow, how often the board is asked whether another rank has failed.
constexpr Milliseconds kVisitInterval = 400ms;
// After a failure, the time for the living ranks to report.
constexpr Milliseconds kRollCallPatience = 800ms;
// At a group's end, the time for jobs that nobody has waited for.
constexpr Milliseconds kFlushPatience = 2s;

double Seconds(std::chrono::duration<double> time) { return time.count(); }

std::string MessageOf(const std::exception& error) {
  const auto* ours = dynamic_cast<const c10::Error*>(&error);
  std::string text = ours != nullptr ? ours->msg() : error.what();
  return text.starts_with("KeyboardInterrupt") ? "interrupted" : text;
}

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
  const bool first = recent_.empty();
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
  recent_.push_back(job);
  if (recent_.size() > kRemembered) recent_.pop_front();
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

void Watchdog::Abandon(Job& job, const std::exception& cause) {
  CheckLinks(job);
  Fail(Blame(CallOf(job), MessageOf(cause)));
  End(job);
}

void Watchdog::RaiseAtNextWait() {
  if (raised_ || ending_) return;
  HoldFailure(this, failure());
  if (raised_) DropHeldFailure(this);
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

void Watchdog::Outlast(Job& job) {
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

void Watchdog::Order(Job& job) {
  if (!Follow(job)) ThrowIfFailed();
}

bool Watchdog::Follow(Job& job, std::shared_ptr<void> keep) {
  if (job.state == State::kDone) return true;
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kWaitSlice,
                            [&] { return job.state != State::kStarted || failed_; })) {
    lock.unlock();
    ThrowIfInterrupted();
    lock.lock();
  }
  if (job.state == State::kDone) return true;
  if (failed_) return false;
  job.relied_on = true;
  if (keep) job.kept.push_back(std::move(keep));
  job.end->Block(Stream::Current(job.device.index()));
  return true;
}

void Watchdog::Await(Job& job, std::optional<Milliseconds> limit) {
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

std::exception_ptr Watchdog::failure() const {
  const std::scoped_lock lock(mutex_);
  if (!failed_) return nullptr;
  return std::make_exception_ptr(c10::DistBackendError({__func__, __FILE__, __LINE__}, failure_));
}

void Watchdog::ThrowIfFailed() {
  if (!failed_) return;
  // Collects the failures of the other jobs, which would each interrupt some later wait.
  if (!raised_.exchange(true)) AwaitPending(500ms);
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
    if (const auto news = board_.PromptNews()) return Fail(Blame(CallOf(job), *news));
    return Fail(Explain(job, *cause, board_.group().world > 2 ? kRollCallPatience : 0ms));
  }
}

std::string Watchdog::Explain(const Job& job, const std::string& cause, Milliseconds patience) {
  const Call call = CallOf(job);
  const std::string ranks =
      job.peers.empty() ? board_.RollCall(call, patience) : "waiting for " + NameRanks(job.peers);
  return Blame(call, ranks + ": " + cause);
}

std::string Watchdog::Blame(const Call& call, const std::string& cause) const {
  return c10::str(call.Title(), " on group ", board_.group().name, ": ", cause);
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
  std::string dump = c10::str("[tenon] Rank ", board_.group().rank, ": ", message,
                              "\n[tenon] Its recent calls on that group, oldest first:\n");
  for (const CallRecord& call : Recent()) {
    dump += c10::str("[tenon]   ", call.collective, " #", call.sequence,
                     call.detail.empty() ? "" : " ", call.detail, " on ", call.device, ", ",
                     call.started_seconds_ago, " s ago: ", call.state, "\n");
  }
  std::fputs(dump.c_str(), stderr);
  board_.Announce(message);
  if (!Stop(message)) return;
  for (const auto& link : Links()) link->Abort(message);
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

void Watchdog::Inspect(Job& job) {
  CheckLinks(job);
  std::unique_lock lock(mutex_);
  if (failed_ || job.ended()) return;
  const bool collective = job.peers.empty();
  const auto waited = Clock::now() - (collective ? std::max(job.started_at, last_collective_ended_)
                                                 : job.started_at);
  const bool report = collective && !job.reported;
  // A report need not wait for the interval, but only one visit is under way at a time.
  const bool visit = waited > kSlow && !visiting_ && (report || Clock::now() >= next_visit_);
  visiting_ |= visit;
  job.reported |= visit;
  lock.unlock();
  if (visit) Spawn([this, call = CallOf(job), report] { VisitBoard(call, report); });
  const Milliseconds timeout = job.timeout.value_or(timeout_);
  if (waited < timeout) return;
  const std::scoped_lock explaining(explaining_);
  if (!failed_) Fail(Explain(job, c10::str("timed out after ", Seconds(timeout), " s"), 0s));
}

// On a thread of its own, since the store may have stalled. Some transports tell only a dead rank's
// neighbours, and the others learn of it here.
void Watchdog::VisitBoard(const Call& call, bool report) {
  if (report) board_.Report(call);
  if (const auto news = board_.News()) Fail(Blame(call, *news));
  const std::scoped_lock lock(mutex_);
  visiting_ = false;
  next_visit_ = Clock::now() + kVisitInterval;
}

bool Watchdog::Flush(Patience patience) {
  const Clock::time_point deadline = Clock::now() + kFlushPatience;
  // On host-addressable memory the host waits for results as soon as it uses them. A job that is
  // still pending at the end then seldom has a use, as after Ctrl-C, and Close reports its loss.
  const bool patient = patience == Patience::kFull && !UseDriver().host_addressable;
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

void Watchdog::AwaitPending(Milliseconds limit) {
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
  AwaitPending(kFlushPatience);
  std::unique_lock lock(mutex_);
  closed_ = true;
  closing_.notify_all();
  // Bounded, since a task may be the caller, or need the GIL that the caller holds.
  changed_.wait_for(lock, kFlushPatience, [&] { return tasks_ == 0; });
}

std::vector<CallRecord> Watchdog::Recent() const {
  static constexpr const char* kStates[] = {"pending", "pending", "done", "failed"};
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  std::vector<CallRecord> records;
  records.reserve(recent_.size());
  for (const auto& job : recent_) {
    records.push_back({job->call.name, job->call.detail, job->device.str(),
                       kStates[static_cast<int>(job->state.load())], job->call.sequence,
                       Seconds(now - job->started_at),
                       Seconds((job->ended() ? job->ended_at : now) - job->started_at)});
  }
  return records;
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
