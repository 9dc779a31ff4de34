#ifndef TENON_DISTRIBUTED_HEALTH_JOB_H_
#define TENON_DISTRIBUTED_HEALTH_JOB_H_

#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "device/stream/event.h"
#include "distributed/health/call.h"

namespace tenon {

// One call from its start to its end: a collective, or messages that travel together.
struct Job {
  using Clock = std::chrono::steady_clock;
  // kLaunched: all of it is on a stream.
  enum class State { kStarted, kLaunched, kDone, kFailed };

  Job(Call call, c10::Device device) : call(std::move(call)), device(device) {}
  bool ended() const { return state >= State::kDone; }

  Call call;
  const c10::Device device;
  const Caller caller = Caller::Current();
  std::vector<int> peers;  // Of sends and receives. A collective has none.
  std::optional<Milliseconds> timeout;
  uint64_t turn = 0;  // A collective's place in its channel's line.
  bool is_barrier = false;
  int32_t source = -1;  // Of a receive, once it is done.
  std::atomic<State> state = State::kStarted;
  // If set before the job is handed out, it is called when somebody waits for the job's launch.
  std::function<void()> hurry;

  // The watchdog's, under its lock.
  Clock::time_point started_at, ended_at;
  std::list<std::shared_ptr<Job>>::iterator place;
  Tick launched_at = 0;
  std::shared_ptr<Event> end;  // Until it ends, or for good if a failure has spoiled its results.
  std::vector<std::function<void()>> when_launched;
  std::vector<std::shared_ptr<void>> kept;  // Until it ends.
  bool relied_on = false, reported = false;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_HEALTH_JOB_H_
