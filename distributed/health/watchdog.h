// Tracks the jobs of one channel from start to end, so that no wait for a peer lasts for ever.
//
// Say that rank 1 of three never calls all_reduce #7. After 250 ms, the watchdogs of ranks 0 and 2
// record in the group's store that they are at #7. At the timeout, rank 0's finds no such record
// for rank 1, and fails with "all_reduce #7 on group 0: no word from rank 1: timed out after 600
// s". It puts that in the store, where rank 2's finds it.
//
// A failure is final: it aborts the transports, and every later call raises it. A thread whose work
// it has spoiled gets it from a wait for the device, if no call has raised it there, even after the
// group's end (see device/stream/late_failures.h).
#ifndef TENON_DISTRIBUTED_HEALTH_WATCHDOG_H_
#define TENON_DISTRIBUTED_HEALTH_WATCHDOG_H_

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "device/stream/event.h"
#include "distributed/health/call_log.h"
#include "distributed/health/callbacks.h"
#include "distributed/health/group_store.h"
#include "distributed/health/job.h"

namespace tenon {

// Whether a flush waits, up to the timeout, for the jobs whose results the user is counting on.
enum class FlushMode { kBrief, kFull };

class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  explicit Watchdog(const GroupStore& store) : store_(store), timeout_(store.group().timeout) {}

  void Watch(const std::shared_ptr<Link>& link);
  void set_timeout(Milliseconds timeout) { timeout_ = timeout; }
  // As Spawn, for a task that Close waits for.
  void Spawn(std::function<void()> task);

  // Numbers the job. Launched or Abandon must follow, unless this throws. With `after`, a
  // collective comes next after the one of that number, and the later ones move up.
  void Start(const std::shared_ptr<Job>& job, std::optional<uint64_t> after = std::nullopt);
  // The rest of the job is on a stream, before `end`. With none, it is done.
  void Launched(Job& job, std::shared_ptr<Event> end);
  // Fails the channel, since the peers cannot know how far this rank got.
  void Abandon(Job& job, const std::exception& cause);
  // The same, where the job's caller has gone on. Its next wait for the device raises the failure,
  // unless a call raises it first.
  void AbandonInBackground(Job& job, const std::exception& cause);

  // Has a background thread call `callback` once the job is launched or has failed.
  void WhenLaunched(Job& job, std::function<void()> callback);
  // While the result lasts, Ctrl-C fails the channel. Nothing else could end a wait for a future.
  std::shared_ptr<void> ExpectFutureWait();

  // Whether the job has ended. Does not block.
  bool Poll(Job& job);
  // The host waits for the job's end. Throws if the job fails, or at `limit`.
  void Wait(Job& job, std::optional<Milliseconds> limit = std::nullopt);
  // The same, but a failure is left for the user's next wait to raise.
  void WaitNoThrow(Job& job);
  // The host waits only for the job's launch, and the current stream for the rest. Throws if the
  // job has failed.
  void BlockStream(Job& job);
  // The same, but false after a failure. It holds `keep` until the job's end.
  bool TryBlockStream(Job& job, std::shared_ptr<void> keep = nullptr);
  // The stream of a launched job that has not ended, and when the job was put there.
  std::optional<std::pair<Stream, Tick>> PlaceOf(const Job& job) const;

  // Fails the channel if a transport has failed under the job, and says whether it is failed.
  bool CheckLinks(const Job& job);
  bool failed() const { return failed_; }
  std::exception_ptr failure() const;
  void ThrowIfFailed();
  // The calling thread knows of any failure, so none of its waits for the device need raise it.
  void Acknowledge();
  // Gives pending jobs a chance to end, and says whether they did so with no failure.
  bool Flush(FlushMode mode);
  // Fails what is pending and all later calls with `reason`, quietly.
  void Close(const std::string& reason);
  // Between these two, this rank makes no calls, and a peer that waits for one fails.
  void Leave();
  void Rejoin() { ++rejoins_; }

  uint64_t collectives() const { return collectives_; }
  std::vector<CallRecord> Recent() const;

 private:
  using Clock = Job::Clock;

  using Jobs = std::list<std::shared_ptr<Job>>;

  void SpawnLocked(std::function<void()> task);
  void Run();
  void Patrol();
  Jobs& ListOf(const Job& job) { return job.peers.empty() ? open_collectives_ : open_messages_; }
  std::shared_ptr<Job> Oldest(const Jobs& jobs) const;
  void HandOnCallbacks(Job& job, std::unique_lock<std::mutex>& lock);
  void End(Job& job);
  void WaitForPending(Milliseconds limit);
  std::vector<std::shared_ptr<Job>> Pending() const;
  std::vector<std::shared_ptr<Link>> Links() const;

  // These are in watchdog_failures.cc.
  void Inspect(Job& job);
  void PollStore(const Call& call, const std::vector<int>& peers, bool report);
  std::optional<int> FindLeaver(const Call& call, const std::vector<int>& peers);
  void OweFailure(const Job& job);
  void Fail(const std::string& message);
  bool Stop(const std::string& message);
  std::string Explain(const Job& job, const std::string& cause, Milliseconds timeout);
  Call CallOf(const Job& job) const;
  std::string WithCallName(const Call& call, const std::string& cause) const;

  GroupStore store_;
  std::atomic<Milliseconds> timeout_;
  std::atomic<bool> failed_ = false, collected_ = false, ending_ = false;
  std::atomic<uint64_t> collectives_ = 0, rejoins_ = 0;
  // Held while a failure is being explained, so that its consequences do not get there first.
  std::recursive_mutex explaining_;

  mutable std::mutex mutex_;
  std::condition_variable changed_, closing_;
  std::vector<std::weak_ptr<Link>> links_;
  Jobs open_collectives_, open_messages_;
  std::deque<std::weak_ptr<Job>> launched_messages_;  // They may end in any order.
  Callbacks callbacks_{[this](std::function<void()> task) { Spawn(std::move(task)); }};
  CallLog log_;
  std::exception_ptr failure_;
  std::set<uint64_t> told_;                                       // The threads that know of it.
  std::unordered_map<c10::Stream, std::shared_ptr<Event>> lost_;  // Each one's last failed job.
  int future_waits_ = 0;
  uint32_t ctrl_cs_before_futures_ = 0;
  uint64_t exchanges_ = 0;
  Clock::time_point last_collective_ended_, next_poll_;
  int tasks_ = 0;
  bool running_ = false, polling_ = false, closed_ = false;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_HEALTH_WATCHDOG_H_
