#include "distributed/health/watchdog.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <utility>

#include "device/driver/interrupt.h"
#include "device/stream/event.h"
#include "distributed/health/threads.h"

namespace tenon {
namespace {

using namespace std::chrono_literals;
using State = Job::State;

// At a group's end, the time for jobs that nobody has waited for.
constexpr Milliseconds kFlushTimeout = 2s;
// How many launched messages the thread polls in one round.
constexpr size_t kMostPolls = 256;

}  // namespace

void Watchdog::Watch(const std::shared_ptr<Link>& link) {
  const std::scoped_lock lock(mutex_);
  links_.push_back(link);
}

void Watchdog::Spawn(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  SpawnLocked(std::move(task));
}

void Watchdog::SpawnLocked(std::function<void()> task) {
  tenon::Spawn([self = shared_from_this(), task = std::move(task)]() mutable {
    std::exchange(task, nullptr)();
    const std::scoped_lock lock(self->mutex_);
    --self->tasks_;
    self->changed_.notify_all();
  });
  ++tasks_;
}

void Watchdog::Start(const std::shared_ptr<Job>& job, std::optional<uint64_t> after) {
  const std::scoped_lock lock(mutex_);
  if (!running_) SpawnLocked([this] { Run(); });
  running_ = true;
  job->call.sequence = job->peers.empty() ? ++collectives_ : ++exchanges_;
  job->started_at = Clock::now();
  Jobs& jobs = ListOf(*job);
  auto place = jobs.end();
  if (after) {
    while (place != jobs.begin() && (*std::prev(place))->call.sequence > *after) {
      ++(*--place)->call.sequence;
    }
    job->call.sequence = *after + 1;
  }
  job->place = jobs.insert(place, job);
  log_.Add(job);
}

void Watchdog::Launched(Job& job, std::shared_ptr<Event> end) {
  if (!end) return End(job);
  std::unique_lock lock(mutex_);
  job.end = std::move(end);
  job.launched_at = NextTick();
  job.state = State::kLaunched;
  if (!job.peers.empty()) launched_messages_.push_back(*job.place);
  const std::shared_ptr<Job> oldest = ListOf(job).front();
  HandOnCallbacks(job, lock);
  // The thread alone is too slow to free the streams of a quick succession of jobs.
  if (oldest.get() != &job) Poll(*oldest);
  Poll(job);
}

void Watchdog::HandOnCallbacks(Job& job, std::unique_lock<std::mutex>& lock) {
  auto callbacks = std::exchange(job.when_launched, {});
  lock.unlock();
  changed_.notify_all();
  for (auto& callback : callbacks) callbacks_.Add(std::move(callback));
}

void Watchdog::WhenLaunched(Job& job, std::function<void()> callback) {
  if (job.hurry) job.hurry();
  std::unique_lock lock(mutex_);
  job.when_launched.push_back(std::move(callback));
  if (job.state != State::kStarted) HandOnCallbacks(job, lock);
}

std::shared_ptr<void> Watchdog::ExpectFutureWait() {
  const std::scoped_lock lock(mutex_);
  if (future_waits_++ == 0) ctrl_cs_before_futures_ = CtrlCCount();
  return {nullptr, [self = shared_from_this()](void*) {
            const std::scoped_lock lock(self->mutex_);
            --self->future_waits_;
          }};
}

bool Watchdog::Poll(Job& job) {
  if (job.state != State::kLaunched) return job.ended();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Event> end = job.end;
  lock.unlock();
  if (end && !end->Query()) return false;
  End(job);
  return true;
}

void Watchdog::WaitNoThrow(Job& job) {
  PollUntil([&] { return Poll(job) || failed_; });
}

void Watchdog::End(Job& job) {
  CheckLinks(job);
  std::unique_lock lock(mutex_);
  if (job.ended()) return;
  job.ended_at = Clock::now();
  if (job.peers.empty()) last_collective_ended_ = job.ended_at;
  if (const auto stream = failed_ && job.end ? job.end->stream() : std::nullopt) {
    if (ending_ && !job.relied_on) {
      job.end->ForgetFailures();
    } else {
      lost_[*stream] = job.end;
    }
  }
  if (job.end && (failed_ || !job.end->IsSpoiled())) job.end.reset();
  job.kept.clear();
  job.state = failed_ ? State::kFailed : State::kDone;
  const std::shared_ptr<Job> alive = *job.place;
  ListOf(job).erase(job.place);
  HandOnCallbacks(job, lock);
}

void Watchdog::BlockStream(Job& job) {
  if (!TryBlockStream(job)) ThrowIfFailed();
}

bool Watchdog::TryBlockStream(Job& job, std::shared_ptr<void> keep) {
  if (job.state == State::kDone && !job.end) return true;
  if (job.hurry) job.hurry();
  std::unique_lock lock(mutex_);
  WaitUntil(changed_, lock, [&] { return job.state != State::kStarted || failed_; });
  if (job.state != State::kDone) {
    if (failed_) return false;
    job.relied_on = true;
    if (keep) job.kept.push_back(std::move(keep));
  }
  if (job.end) job.end->Block(Stream::Current(job.device.index()));
  return true;
}

std::optional<std::pair<Stream, Tick>> Watchdog::PlaceOf(const Job& job) const {
  const std::scoped_lock lock(mutex_);
  const auto stream = job.state == State::kLaunched ? job.end->stream() : std::nullopt;
  return stream ? std::optional(std::pair(*stream, job.launched_at)) : std::nullopt;
}

void Watchdog::Wait(Job& job, std::optional<Milliseconds> limit) {
  if (job.state == State::kDone && !job.end) return;
  if (job.hurry) job.hurry();
  const Caller caller = Caller::Current();
  const Clock::time_point start = Clock::now();
  BeginWait();
  for (;;) {
    std::unique_lock lock(mutex_);
    const auto slice = std::min<std::chrono::nanoseconds>(kWaitSlice, limit.value_or(1h));
    changed_.wait_for(lock, slice, [&] { return job.state != State::kStarted || failed_; });
    const std::shared_ptr<Event> end = job.end;
    lock.unlock();
    if (end && !failed_ && end->WaitAtMost(slice)) End(job);
    if (job.state == State::kDone) break;
    ThrowIfFailed();
    TORCH_CHECK_WITH(DistBackendError, !limit || Clock::now() - start < *limit,
                     Explain(job, c10::str("wait() timed out after ", Seconds(*limit), " s"), 0s));
    ThrowIfInterrupted();
  }
  if (job.end) job.end->ThrowIfSpoiled(caller, tenon::Wait::kImplicit);
}

void Watchdog::Run() {
  std::unique_lock lock(mutex_);
  while (!closing_.wait_for(lock, kWaitSlice, [&] { return closed_; })) {
    lock.unlock();
    try {
      Patrol();
    } catch (const std::exception& error) {
      // With no room for a thread or a message, the next round may still do better.
      TORCH_WARN_ONCE("The watchdog of group ", store_.group().name, " is held up. ", error.what());
    }
    lock.lock();
  }
}

// A round costs the same however many jobs are pending: the oldest is the first to time out.
void Watchdog::Patrol() {
  for (const Jobs* jobs : {&open_collectives_, &open_messages_}) {
    std::shared_ptr<Job> job;
    while ((job = Oldest(*jobs)) && Poll(*job)) {
    }
    if (job) Inspect(*job);
  }
  std::unique_lock lock(mutex_);
  std::vector<std::shared_ptr<Job>> next;
  while (!launched_messages_.empty() && next.size() < kMostPolls) {
    const std::shared_ptr<Job> job = launched_messages_.front().lock();
    launched_messages_.pop_front();
    if (job && !job->ended()) next.push_back(job);
  }
  launched_messages_.insert(launched_messages_.end(), next.begin(), next.end());
  const bool has_future_waits = future_waits_ != 0;
  const uint32_t ctrl_cs = ctrl_cs_before_futures_;
  lock.unlock();
  for (const auto& job : next) Poll(*job);
  if (has_future_waits && !failed_ && InterruptedSince(ctrl_cs)) {
    Fail(c10::str("a wait for a future of group ", store_.group().name, " was interrupted"));
  }
  callbacks_.Unblock();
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
  while (open_collectives_.size() + open_messages_.size() != 0 && Clock::now() < deadline) {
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
  Stop(reason);
  for (const auto& job : Pending()) {
    std::unique_lock lock(mutex_);
    if (!job->relied_on) continue;
    lock.unlock();
    OweFailure(*job);
  }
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
  std::vector<std::shared_ptr<Job>> jobs(open_collectives_.begin(), open_collectives_.end());
  jobs.insert(jobs.end(), open_messages_.begin(), open_messages_.end());
  return jobs;
}

std::shared_ptr<Job> Watchdog::Oldest(const Jobs& jobs) const {
  const std::scoped_lock lock(mutex_);
  return jobs.empty() ? nullptr : jobs.front();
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
