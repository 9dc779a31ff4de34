// Work that runs on another thread, and waits for it.
#ifndef TENON_DRIVERS_HOST_RUNTIME_COMPLETION_H_
#define TENON_DRIVERS_HOST_RUNTIME_COMPLETION_H_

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
#include "drivers/common/late_failures.h"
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
  // Completions of one queue finish in the order of their position, and none succeeds after one has
  // failed. So the latest stands for them all, and sets stay small however much is queued.
  struct Queue {
    bool operator==(const Queue&) const = default;
    uint64_t communicator;
    const void* owner;
  };

  Completion(Queue queue, uint64_t position) : queue_(queue), position_(position) {}

  void Finish(const std::optional<Error>& failure);
  bool done() const { return done_.load(std::memory_order_acquire); }
  // False if `deadline` came first.
  bool WaitUntil(Clock::time_point deadline);
  // Has Finish call `listener`, unless it is done already.
  void OnFinish(std::function<void()> listener);

  // These need done().
  // Null after a success.
  const std::shared_ptr<drivers::LateFailure>& failure() const { return failure_; }
  Clock::time_point finished_at() const { return finished_at_; }

  // Whether nothing is left to wait for or to report.
  bool Settled() const { return done() && (!failure_ || failure_->reported()); }
  Queue queue() const { return queue_; }
  uint64_t position() const { return position_; }

 private:
  const Queue queue_;
  const uint64_t position_;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::atomic<bool> done_ = false;
  std::shared_ptr<drivers::LateFailure> failure_;
  Clock::time_point finished_at_;
  std::vector<std::function<void()>> listeners_;
};

using Completions = std::vector<std::shared_ptr<Completion>>;

// Whether work that follows `earlier` may run. It throws if any failed: its input would be garbage.
bool MayFollow(const Completions& earlier);

// False at the timeout. Throws an interrupt.
bool WaitForEnd(const TenonCore* core, const Completions& completions, int64_t timeout_ns);
// The same, and then it throws a failure that it is the first to see.
bool WaitForAll(const TenonCore* core, const Completions& completions, int64_t timeout_ns);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_RUNTIME_COMPLETION_H_
