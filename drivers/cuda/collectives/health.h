// What the lanes of a group share: one failure, one timeout, and the count of their threads.
#ifndef TENON_DRIVERS_CUDA_COLLECTIVES_HEALTH_H_
#define TENON_DRIVERS_CUDA_COLLECTIVES_HEALTH_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "drivers/cuda/runtime/context.h"

namespace tenon::cuda {

using Clock = std::chrono::steady_clock;

// Only its constructor calls CUDA, which a stuck collective may block.
class Health : public std::enable_shared_from_this<Health> {
 public:
  Health(TenonContext& context, const TenonGroup& group);

  // Fails all pending and later work, unless there has been a failure already. Does not block.
  void Fail(const Error& error);
  std::optional<Error> Failure();
  void ThrowIfFailed();
  bool IsOverdue(Clock::time_point start) const;
  // Polls `done` until the timeout or a failure. Within a call of the core's, Ctrl-C ends it too.
  void Await(const char* what, const std::function<bool()>& done);

  // Runs `body` on a thread of the group's own.
  void Spawn(std::function<void()> body);
  // For those threads: calls `check` now and then, until the group has failed or `check` throws.
  void Patrol(const std::function<void()>& check);
  // Fails the group, gives its threads a moment to end, and leaves them to finish alone.
  void Close();

  // The inspector says when it has looked at all pending work, and whether for the last time.
  void NoteInspection(bool last);
  Clock::time_point inspected_at() const { return inspected_at_; }
  // Gives up soon, since CUDA may be holding the inspector up.
  void AwaitLastInspection();

  const TenonCore& core;
  const int gpu;
  Fault* const fault;  // A kernel posts here to fail the group.

 private:
  const int64_t timeout_ns_;
  std::atomic<Clock::time_point> inspected_at_ = Clock::now();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Error> failure_;  // Set once.
  int threads_ = 0;
  bool inspections_ended_ = false;
};

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COLLECTIVES_HEALTH_H_
