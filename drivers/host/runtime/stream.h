// Copies and kernels run on the calling thread, so the only work that a stream can hold is what
// runs elsewhere: queued collectives. A stream is the set of those, and an event a copy of the set.
#ifndef TENON_DRIVERS_HOST_RUNTIME_STREAM_H_
#define TENON_DRIVERS_HOST_RUNTIME_STREAM_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "drivers/common/error.h"
#include "tenon/driver.h"

namespace tenon::host {

using Clock = std::chrono::steady_clock;
using drivers::Error;

// How often a blocked call looks for an interrupt.
inline constexpr std::chrono::milliseconds kPollInterval{50};

// `timeout_ns` after `start`. TENON_FOREVER, and anything as good as that, gives the largest time.
Clock::time_point Deadline(Clock::time_point start, int64_t timeout_ns);

// The end of one piece of queued work.
class Completion {
 public:
  // Completions of one lane finish in the order of their position, and none succeeds after one has
  // failed. So the latest stands for them all, and sets stay small however much is queued.
  struct Lane {
    bool operator==(const Lane&) const = default;
    uint64_t communicator;
    const void* queue;
  };

  Completion(Lane lane, uint64_t position) : lane_(lane), position_(position) {}

  void Finish(std::optional<Error> failure);
  bool done() const { return done_.load(std::memory_order_acquire); }
  // False if `deadline` came first.
  bool WaitUntil(Clock::time_point deadline);
  // Has Finish call `listener`, unless it is done already.
  void OnFinish(std::function<void()> listener);

  // These need done().
  const std::optional<Error>& failure() const { return failure_; }
  Clock::time_point finished_at() const { return finished_at_; }
  // True for the one caller that is to report the failure.
  bool ClaimFailure() { return failure_ && !reported_.exchange(true); }

  // Whether nothing is left to wait for or to report.
  bool Settled() const { return done() && (!failure_ || reported_); }
  Lane lane() const { return lane_; }
  uint64_t position() const { return position_; }

 private:
  const Lane lane_;
  const uint64_t position_;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::atomic<bool> done_ = false, reported_ = false;
  std::optional<Error> failure_;
  Clock::time_point finished_at_;
  std::vector<std::function<void()>> listeners_;
};

using Completions = std::vector<std::shared_ptr<Completion>>;

// Whether work that follows `earlier` may run. It throws if any failed: its input would be garbage.
bool MayFollow(const Completions& earlier);

class Stream {
 public:
  bool idle() const { return idle_.load(std::memory_order_acquire); }
  // What later work must wait for.
  Completions Pending();
  void Add(const Completions& completions);
  // False at the timeout. Throws a failure that it is the first to see, or an interrupt.
  bool Wait(const TenonCore* core, int64_t timeout_ns);
  // Makes the calling thread the place where the stream's next work may run.
  void Drain(const TenonCore* core) {
    if (!idle()) Wait(core, TENON_FOREVER);
  }

 private:
  void DropSettled();

  std::atomic<bool> idle_ = true;
  std::mutex mutex_;
  Completions pending_;
};

class Event {
 public:
  explicit Event(bool timed) : timed_(timed) {}

  void Record(Stream& stream);
  Completions Pending();
  // As Stream::Wait.
  bool Wait(const TenonCore* core, int64_t timeout_ns);
  // When the stream reached the latest record.
  Clock::time_point ReachedAt();

 private:
  const bool timed_;
  std::mutex mutex_;
  Completions pending_;
  std::optional<Clock::time_point> recorded_at_;
};

}  // namespace tenon::host

struct TenonStream : tenon::host::Stream {};
struct TenonEvent : tenon::host::Event {
  using Event::Event;
};

#endif  // TENON_DRIVERS_HOST_RUNTIME_STREAM_H_
