#include "drivers/cuda/collectives/health.h"

#include <thread>
#include <utility>

namespace tenon::cuda {
namespace {

using namespace std::chrono_literals;

constexpr auto kPatrolPeriod = 50ms, kInspectionLimit = 1000ms, kCloseLimit = 3000ms;

thread_local bool on_own_thread = false;

}  // namespace

Health::Health(TenonContext& context, const TenonGroup& group)
    : core(*context.core),
      gpu(context.DeviceAt(group.device).gpu),
      fault(context.NewFault()),
      timeout_ns_(group.timeout_ns) {}

void Health::Fail(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = error;
  changed_.notify_all();
}

std::optional<Error> Health::Failure() {
  const std::lock_guard lock(mutex_);
  if (!failure_ && TicketOf(*fault) != 0) failure_ = ErrorOf(*fault);
  return failure_;
}

void Health::ThrowIfFailed() {
  if (const std::optional<Error> failure = Failure()) throw Error(*failure);
}

bool Health::IsOverdue(Clock::time_point start) const {
  return timeout_ns_ >= 0 && Clock::now() - start > std::chrono::nanoseconds(timeout_ns_);
}

void Health::Await(const char* what, const std::function<bool()>& done) {
  const Clock::time_point start = Clock::now();
  while (!done()) {
    // A launch that is given up on still runs, and nothing keeps its buffers from reuse. So even a
    // failure waits this long.
    if (Clock::now() - start < 5ms) {
      std::this_thread::yield();
      continue;
    }
    ThrowIfFailed();
    if (IsOverdue(start))
      throw Error(TENON_TIMED_OUT, what, " took longer than the group's timeout");
    if (!on_own_thread && core.interrupted() != 0)
      throw Error(TENON_INTERRUPTED, what, " was interrupted");
    std::this_thread::sleep_for(1ms);
  }
}

void Health::Spawn(std::function<void()> body) {
  const std::lock_guard lock(mutex_);
  std::thread([self = shared_from_this(), body = std::move(body)]() mutable {
    on_own_thread = true;
    std::exchange(body, nullptr)();
    const std::lock_guard lock(self->mutex_);
    --self->threads_;
    self->changed_.notify_all();
  }).detach();
  ++threads_;
}

void Health::Patrol(const std::function<void()>& check) {
  while (!Failure()) {
    check();
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kPatrolPeriod, [&] { return failure_.has_value(); });
  }
}

void Health::Close() {
  Fail(Error(TENON_FAILED, "the group was destroyed"));
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kCloseLimit, [&] { return threads_ == 0; });
}

void Health::NoteInspection(bool last) {
  inspected_at_ = Clock::now();
  if (!last) return;
  const std::lock_guard lock(mutex_);
  inspections_ended_ = true;
  changed_.notify_all();
}

void Health::AwaitLastInspection() {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kInspectionLimit, [&] { return inspections_ended_; });
}

}  // namespace tenon::cuda
