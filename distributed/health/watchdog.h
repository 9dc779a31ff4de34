// Follows the calls of one channel from start to end: bounds them by the timeout, explains and
// keeps the first failure, and remembers the latest ones.
//
// A failure is final. It aborts the links, every later call raises it, and the other ranks find it
// on the board. If it would otherwise go unseen, the next wait for the device raises it, even after
// the group's end (see device/stream/late_failures.h).
#ifndef TENON_DISTRIBUTED_HEALTH_WATCHDOG_H_
#define TENON_DISTRIBUTED_HEALTH_WATCHDOG_H_

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "device/stream/stream.h"
#include "distributed/health/call.h"
#include "distributed/health/group_store.h"

namespace tenon {

struct Job {
  using Clock = std::chrono::steady_clock;
  // kLaunched: all of it is on a stream.
  enum class State { kStarted, kLaunched, kDone, kFailed };

  Job(Call call, c10::Device device) : call(std::move(call)), device(device) {}
  bool ended() const { return state >= State::kDone; }

  Call call;
  const c10::Device device;
  std::vector<int> peers;  // Of sends and receives. A collective has none.
  std::optional<Milliseconds> timeout;
  uint64_t turn = 0;  // A collective's place in its channel's line.
  bool is_barrier = false;
  int32_t source = -1;  // Of a receive, once it is done.
  std::atomic<State> state = State::kStarted;

  // The watchdog's, under its lock.
  Clock::time_point started_at, ended_at;
  std::shared_ptr<Event> end;
  std::vector<std::shared_ptr<void>> kept;  // Until it ends.
  bool relied_on = false, reported = false;
};

// Whether a flush waits, up to the timeout, for the jobs whose results the user is counting on.
enum class Patience { kBrief, kFull };

struct CallRecord {
  std::string collective, detail, device, state;
  uint64_t sequence;
  double started_seconds_ago, seconds;
};

class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  explicit Watchdog(const Board& board) : board_(board), timeout_(board.group().timeout) {}

  void Watch(const std::shared_ptr<Link>& link);
  void set_timeout(Milliseconds timeout) { timeout_ = timeout; }
  // As Spawn, for a task that Close waits for.
  void Spawn(std::function<void()> task);

  // Numbers the job. Launched or Abandon must follow. With `after`, a collective comes next after
  // the one of that number, and the later ones move up.
  void Start(const std::shared_ptr<Job>& job, std::optional<uint64_t> after = std::nullopt);
  // The rest of the job is on a stream, before `end`. With none, it is done.
  void Launched(Job& job, std::shared_ptr<Event> end);
  // Fails the channel, since the peers cannot know how far this rank got.
  void Abandon(Job& job, const std::exception& cause);
  // Has the next wait for the device raise the failure, unless a call raises it first.
  void RaiseAtNextWait();

  // Whether the job has ended. Does not block.
  bool Poll(Job& job);
  // Waits for its end, or for a failure, which is left for the user's next wait to raise.
  void Outlast(Job& job);
  // Waits for its launch, makes the current stream wait for the rest, and holds `keep` until then.
  // False after a failure.
  bool Follow(Job& job, std::shared_ptr<void> keep = nullptr);
  // These throw if the job fails. Order is otherwise as Follow. Await waits for the job's end, and
  // throws at `limit`.
  void Order(Job& job);
  void Await(Job& job, std::optional<Milliseconds> limit = std::nullopt);

  bool failed() const { return failed_; }
  std::exception_ptr failure() const;
  void ThrowIfFailed();
  // The user knows of any failure, so no wait for the device need raise it.
  void Acknowledge();
  // Gives pending jobs a chance to end, and says whether they did so with no failure.
  bool Flush(Patience patience);
  // Fails what is pending and all later calls with `reason`, quietly.
  void Close(const std::string& reason);

  uint64_t collectives() const { return collectives_; }
  std::vector<CallRecord> Recent() const;

 private:
  using Clock = Job::Clock;

  void Run();
  void Inspect(Job& job);
  void VisitBoard(const Call& call, bool report);
  void End(Job& job);
  void CheckLinks(const Job& job);
  void Fail(const std::string& message);
  bool Stop(const std::string& message);
  void AwaitPending(Milliseconds limit);
  std::string Explain(const Job& job, const std::string& cause, Milliseconds patience);
  Call CallOf(const Job& job) const;
  std::string Blame(const Call& call, const std::string& cause) const;
  std::vector<std::shared_ptr<Job>> Pending() const;
  std::vector<std::shared_ptr<Link>> Links() const;

  Board board_;
  std::atomic<Milliseconds> timeout_;
  std::atomic<bool> failed_ = false, raised_ = false, ending_ = false;
  std::atomic<uint64_t> collectives_ = 0;
  // Held while a failure is being explained, so that its consequences do not get there first.
  std::recursive_mutex explaining_;

  mutable std::mutex mutex_;
  std::condition_variable changed_, closing_;
  std::vector<std::weak_ptr<Link>> links_;
  std::deque<std::shared_ptr<Job>> pending_, recent_;
  std::string failure_;
  uint64_t exchanges_ = 0;
  Clock::time_point last_collective_ended_, next_visit_;
  int tasks_ = 0;
  bool visiting_ = false, closed_ = false;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_HEALTH_WATCHDOG_H_
