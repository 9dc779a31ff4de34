#include "drivers/cuda/collectives/lane.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "drivers/cuda/runtime/loading.h"

namespace tenon::cuda {
namespace {

using namespace std::chrono_literals;

constexpr auto kFlushLimit = 2000ms;

ncclConfig_t NonBlocking() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  // A child that shared its parent's resources would also be aborted with it.
  config.splitShare = 0;
  return config;
}

}  // namespace

Mark MarkOf(cudaStream_t stream) {
  Mark event = NewEvent();
  TENON_CUDA(cudaEventRecord, event.get(), stream);
  return event;
}

// A failure here means a broken context, which the next call on it reports.
Lane::~Lane() {
  if (stream_ != nullptr && cudaStreamDestroy(stream_) != cudaSuccess) cudaGetLastError();
}

// ---- On the callers' threads

void Lane::Open(Plan plan) {
  comm_ = plan.made;
  health_->Spawn([self = shared_from_this(), plan = std::move(plan)] { self->Keep(plan); });
}

bool Lane::HasSettled() {
  ncclResult_t state = ncclSuccess;
  TENON_NCCL(ncclCommGetAsyncError, comm_, &state);
  CheckNccl(state, "NCCL");
  return state == ncclSuccess;
}

void Lane::Issue(const Calls& calls) {
  health_->ThrowIfFailed();
  TENON_NCCL(ncclGroupStart);
  try {
    calls(comm_, stream_);
  } catch (const Error&) {
    Nccl().ncclGroupEnd();  // It repeats the failure. Left open, it would take in later calls.
    throw;
  }
  TENON_NCCL(ncclGroupEnd);
}

// Until a non-blocking communicator has settled, its kernel may not be on the stream yet.
void Lane::Settle() {
  health_->Await("connecting to a peer", [&] { return HasSettled(); });
}

void Lane::Queue(const TenonLaunch& launch, const Mark& ready, const Calls& calls,
                 const Then& then) try {
  TenonStream& stream = *launch.stream;
  const std::lock_guard turn(turn_);
  health_->ThrowIfFailed();
  TENON_CUDA(cudaStreamWaitEvent, stream_, ready.get(), cudaEventWaitDefault);
  {
    auto no_load = LockForCall(health_->gpu);
    const std::lock_guard lock(in_nccl_);
    Issue(calls);
    no_load.unlock();
    Settle();
  }
  {
    const std::lock_guard lock(mutex_);
    queueing_since_ = Clock::now();
  }
  if (then) then(stream_);
  const Mark end = MarkOf(stream_);
  stream.QueueFallible([&](uint64_t ticket) {
    Track(std::make_shared<Work>(Work{ready, end, stream.failures, ticket, launch.label}));
    TENON_CUDA(cudaStreamWaitEvent, stream.handle, end.get(), cudaEventWaitDefault);
  });
} catch (const Error& error) {
  health_->Fail(error);
  throw;
}

void Lane::Track(const std::shared_ptr<Work>& work) {
  const std::lock_guard lock(mutex_);
  queueing_since_.reset();
  health_->Failure() ? Blame(*work) : pending_.push_back(work);
}

void Lane::Blame(const Work& work) {
  if (const std::optional<Error> failure = health_->Failure()) {
    work.failures->Post(work.ticket, Error(failure->status(), work.label, ": ", failure->what()));
  }
}

// The parent is in progress until the child has connected.
ncclComm_t Lane::Split(int color, int rank) try {
  const std::lock_guard turn(turn_), lock(in_nccl_);
  health_->ThrowIfFailed();
  ncclConfig_t config = NonBlocking();
  TENON_NCCL(ncclCommSplit, comm_, color, rank, &child_, &config);
  health_->Await("splitting the group", [&] {
    return HasSettled() &&
           (color == NCCL_SPLIT_NOCOLOR || __atomic_load_n(&child_, __ATOMIC_ACQUIRE) != nullptr);
  });
  return std::exchange(child_, nullptr);
} catch (const Error& error) {
  health_->Fail(error);
  throw;
}

// ---- On the inspector's thread

void Lane::Inspect() {
  while (true) {
    std::unique_lock lock(mutex_);
    if (pending_.empty()) return;
    const std::shared_ptr<Work> work = pending_.front();
    lock.unlock();
    const bool ended = IsDone(work->end.get()), started = ended || IsDone(work->ready.get());
    const std::lock_guard again(mutex_);  // Given up before `work`, whose events call CUDA.
    if (started && !work->started) work->started = Clock::now();
    if (!ended || pending_.empty()) return;
    pending_.pop_front();
  }
}

// ---- On the lane's own thread

void Lane::Keep(const Plan& plan) {
  std::optional<DeviceScope> scope;
  try {
    scope.emplace(health_->gpu);
    Connect(plan);
    open_ = true;
    health_->Patrol([&] { CheckProgress(); });
  } catch (const Error& error) {
    health_->Fail(error);
  }
  // Aborted work ends as if it had succeeded, so what has not ended is failed first.
  health_->AwaitLastInspection();
  std::unique_lock lock(mutex_);
  const Works lost = std::exchange(pending_, {});
  const bool idle = open_ && lost.empty() && !queueing_since_;
  lock.unlock();
  for (const auto& work : lost) Blame(*work);
  Release(idle);
}

void Lane::Connect(const Plan& plan) {
  const std::lock_guard lock(in_nccl_);
  health_->ThrowIfFailed();
  int lowest = 0, highest = 0;
  TENON_CUDA(cudaDeviceGetStreamPriorityRange, &lowest, &highest);
  TENON_CUDA(cudaStreamCreateWithPriority, &stream_, cudaStreamNonBlocking, highest);
  if (comm_ == nullptr) {
    ncclConfig_t config = NonBlocking();
    config.maxCTAs = plan.most_blocks;
    TENON_NCCL(ncclCommInitRankConfig, &comm_, plan.world, plan.id, plan.rank, &config);
  }
  health_->Await("connecting to the other ranks", [&] { return HasSettled(); });
  if (!plan.first_message) return;
  Issue(plan.first_message);
  Settle();
}

void Lane::CheckProgress() {
  // A caller that holds the lock is looking for errors itself.
  if (const std::unique_lock lock(in_nccl_, std::try_to_lock); lock) HasSettled();
  const std::lock_guard lock(mutex_);
  std::optional<Clock::time_point> since = queueing_since_;
  if (!pending_.empty()) {
    // Work may have started while the inspector is held up.
    const Work& work = *pending_.front();
    since = work.started.value_or(std::max(work.queued, health_->inspected_at()));
  }
  if (since && health_->IsOverdue(*since)) {
    throw Error(TENON_TIMED_OUT, "a peer did not take part within the group's timeout");
  }
}

// The last data of finished work may still be on its way to a peer, and an abort would drop it.
bool Lane::Flush() try {
  if (!HasSettled()) return false;
  TENON_NCCL(ncclCommFinalize, comm_);
  for (const auto limit = Clock::now() + kFlushLimit; Clock::now() < limit;) {
    if (HasSettled()) return true;
    std::this_thread::sleep_for(1ms);
  }
  return false;
} catch (const Error&) {
  return false;
}

void Lane::Release(bool idle) try {
  // A caller that has the turn may have launched work that is not pending yet.
  const std::unique_lock turn(turn_, std::try_to_lock);
  const std::lock_guard lock(in_nccl_);
  if (comm_ == nullptr) return;
  const bool flushed = idle && turn && Flush();
  ncclComm_t comm = std::exchange(comm_, nullptr);
  flushed ? TENON_NCCL(ncclCommDestroy, comm) : TENON_NCCL(ncclCommAbort, comm);
  if (child_ != nullptr) TENON_NCCL(ncclCommAbort, std::exchange(child_, nullptr));
} catch (const Error& error) {
  health_->core.log(TENON_LOG_DEBUG, error.what());
}

}  // namespace tenon::cuda
