#include "drivers/cuda/collectives/communicator.h"

#include <algorithm>
#include <iterator>
#include <thread>
#include <utility>
#include <vector>

namespace tenon::cuda {
namespace {

using namespace std::chrono_literals;

constexpr auto kInspectionPeriod = 50ms, kFlushLimit = 2000ms, kCloseLimit = 3000ms;
// A lane's buffers grow with its thread blocks, and most groups never send a message.
constexpr int kMessageBlocks = 8;
// NCCL connects two ranks at their first message, and that call waits for the peer. Connecting
// beforehand takes memory for every peer, which a large group cannot spare.
constexpr int kMostPreconnected = 16;

bool HasSettled(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  TENON_NCCL(ncclCommGetAsyncError, comm, &state);
  CheckNccl(state, "NCCL");
  return state == ncclSuccess;
}

std::shared_ptr<CUevent_st> Mark(cudaStream_t stream) {
  std::shared_ptr<CUevent_st> event = NewEvent();
  TENON_CUDA(cudaEventRecord, event.get(), stream);
  return event;
}

Error Labelled(const std::string& label, const Error& error) {
  return Error(error.status(), label, ": ", error.what());
}

}  // namespace

Communicator::Communicator(TenonContext& context, const TenonGroup& group)
    : rank(group.rank),
      world(group.world),
      fault(context.NewFault()),
      core_(*context.core),
      gpu_(context.DeviceAt(group.device).gpu),
      timeout_ns_(group.timeout_ns),
      preconnect_bytes_(reinterpret_cast<char*>(context.NewFault())) {}

// A failure here means a broken context, which the next call on it reports.
Communicator::~Communicator() {
  for (const Lane& lane : lanes_) {
    if (lane.stream != nullptr && cudaStreamDestroy(lane.stream) != cudaSuccess) cudaGetLastError();
  }
}

// ---- On the callers' threads

void Communicator::Connect(const LaneIds& ids) {
  watched_ = true;
  std::thread([self = shared_from_this()] { self->Watch(); }).detach();
  int lowest = 0, highest = 0;
  TENON_CUDA(cudaDeviceGetStreamPriorityRange, &lowest, &highest);
  for (int name = 0; name < LanesOf(world); ++name) {
    Lane& lane = lanes_[name];
    const std::lock_guard lock(lane.in_nccl);
    ThrowIfFailed();
    TENON_CUDA(cudaStreamCreateWithPriority, &lane.stream, cudaStreamNonBlocking, highest);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (name != kCollectiveLane) config.maxCTAs = kMessageBlocks;
    TENON_NCCL(ncclCommInitRankConfig, &lane.comm, world, ids[name], rank, &config);
    Await("connecting to the other ranks", [&] { return HasSettled(lane.comm); });
  }
  if (world > 1 && world <= kMostPreconnected) Preconnect();
}

void Communicator::Preconnect() {
  static_assert(kMostPreconnected <= sizeof(Fault));
  for (const LaneName name : {kUpwardLane, kDownwardLane}) {
    Issue(lanes_[name], [&](ncclComm_t comm, cudaStream_t stream) {
      for (int peer = 0; peer < world; ++peer) {
        if (peer == rank) continue;
        if (LaneBetween(rank, peer) == name) {
          TENON_NCCL(ncclSend, preconnect_bytes_ + rank, 1, ncclUint8, peer, comm, stream);
        } else {
          TENON_NCCL(ncclRecv, preconnect_bytes_ + peer, 1, ncclUint8, peer, comm, stream);
        }
      }
    });
    const auto end = Mark(lanes_[name].stream);
    Await("connecting to the other ranks", [&] { return IsDone(end.get()); });
    ThrowIfFailed();
  }
}

// Until a non-blocking communicator has settled, its kernel may not be on the stream yet.
void Communicator::Issue(Lane& lane, const Calls& calls) {
  const std::lock_guard lock(lane.in_nccl);
  ThrowIfFailed();
  TENON_NCCL(ncclGroupStart);
  try {
    calls(lane.comm, lane.stream);
  } catch (const Error&) {
    Nccl().ncclGroupEnd();  // It repeats the failure. Left open, it would take in later calls.
    throw;
  }
  TENON_NCCL(ncclGroupEnd);
  Await("connecting to a peer", [&] { return HasSettled(lane.comm); });
}

void Communicator::Await(const char* what, const std::function<bool()>& done) {
  const Clock::time_point start = Clock::now();
  while (!done()) {
    ThrowIfFailed();
    if (Clock::now() - start < 5ms) {
      std::this_thread::yield();
      continue;
    }
    if (IsOverdue(start))
      throw Error(TENON_TIMED_OUT, what, " took longer than the group's timeout");
    if (core_.interrupted() != 0) throw Error(TENON_INTERRUPTED, what, " was interrupted");
    std::this_thread::sleep_for(1ms);
  }
}

void Communicator::Run(Call& call, const std::vector<Part>& parts) try {
  TenonStream& stream = *call.launch().stream;
  const auto ready = Mark(stream.handle);
  for (const Part& part : parts) {
    Lane& lane = lanes_[part.lane];
    const std::lock_guard turn(lane.turn);
    ThrowIfFailed();
    TENON_CUDA(cudaStreamWaitEvent, lane.stream, ready.get(), cudaEventWaitDefault);
    Issue(lane, part.calls);
    if (part.then) part.then(lane.stream);
    const auto end = Mark(lane.stream);
    stream.QueueFallible([&](uint64_t ticket) {
      Track(lane, {ready, end, stream.failures, ticket, call.launch().label});
      TENON_CUDA(cudaStreamWaitEvent, stream.handle, end.get(), cudaEventWaitDefault);
    });
  }
} catch (const Error& error) {
  Fail(error);
  throw;
}

void Communicator::Track(Lane& lane, Work work) {
  const std::lock_guard lock(mutex_);
  if (failure_) {
    work.failures->Post(work.ticket, Labelled(work.label, *failure_));
  } else {
    lane.pending.push_back(std::move(work));
  }
}

void Communicator::Fail(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = error;
  changed_.notify_all();
}

void Communicator::ThrowIfFailed() {
  const std::lock_guard lock(mutex_);
  if (!failure_ && TicketOf(*fault) != 0) failure_ = ErrorOf(*fault);
  if (failure_) throw Error(*failure_);
}

void Communicator::Close() {
  Fail(Error(TENON_FAILED, "the group was destroyed"));
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kCloseLimit, [&] { return !watched_; });
}

bool Communicator::IsOverdue(Clock::time_point start) const {
  return timeout_ns_ >= 0 && Clock::now() - start > std::chrono::nanoseconds(timeout_ns_);
}

// ---- On the group's own thread

void Communicator::Watch() {
  std::optional<DeviceScope> scope;
  try {
    scope.emplace(gpu_);
    while (true) {
      ThrowIfFailed();
      for (Lane& lane : lanes_) Inspect(lane);
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, kInspectionPeriod, [&] { return failure_.has_value(); });
    }
  } catch (const Error& error) {
    Fail(error);
  }
  const bool idle = PostFailure();
  {
    // Side by side: freeing one lane's memory waits for the kernels of the others.
    std::vector<std::jthread> releases;
    releases.reserve(kLaneCount);
    for (Lane& lane : lanes_) releases.emplace_back([&, own = &lane] { Release(*own, idle); });
  }
  const std::lock_guard lock(mutex_);
  watched_ = false;
  changed_.notify_all();
}

void Communicator::Collect(Lane& lane) {
  const std::lock_guard lock(mutex_);
  std::ranges::move(lane.pending, std::back_inserter(lane.watched));
  lane.pending.clear();
}

void Communicator::Inspect(Lane& lane) {
  // A caller that holds the lock is looking for errors itself.
  if (const std::unique_lock lock(lane.in_nccl, std::try_to_lock); lock && lane.comm != nullptr) {
    HasSettled(lane.comm);
  }
  Collect(lane);
  while (!lane.watched.empty() && IsDone(lane.watched.front().end.get())) lane.watched.pop_front();
  if (lane.watched.empty()) return;
  Work& work = lane.watched.front();
  if (!work.started && IsDone(work.ready.get())) work.started = Clock::now();
  if (work.started && IsOverdue(*work.started)) {
    throw Error(TENON_TIMED_OUT, "a peer did not take part within the group's timeout");
  }
}

// Aborted work ends as if it had succeeded, so this comes first. True if no work was pending.
bool Communicator::PostFailure() {
  bool idle = true;
  for (Lane& lane : lanes_) {
    Collect(lane);
    for (const Work& work : std::exchange(lane.watched, {})) {
      if (cudaEventQuery(work.end.get()) == cudaSuccess) continue;
      work.failures->Post(work.ticket, Labelled(work.label, *failure_));
      idle = false;
    }
  }
  return idle;
}

// The last data of finished work may still be on its way to a peer, and an abort would drop it.
void Communicator::Release(Lane& lane, bool idle) const {
  try {
    const DeviceScope scope(gpu_);
    const std::lock_guard lock(lane.in_nccl);
    ncclComm_t comm = std::exchange(lane.comm, nullptr);
    if (comm == nullptr) return;
    const auto flush = [&] {
      if (!HasSettled(comm) || cudaStreamQuery(lane.stream) != cudaSuccess) return false;
      TENON_NCCL(ncclCommFinalize, comm);
      for (const auto limit = Clock::now() + kFlushLimit; Clock::now() < limit;) {
        if (HasSettled(comm)) return true;
        std::this_thread::sleep_for(1ms);
      }
      return false;
    };
    try {
      idle = idle && flush();
    } catch (const Error&) {
      idle = false;
    }
    idle ? TENON_NCCL(ncclCommDestroy, comm) : TENON_NCCL(ncclCommAbort, comm);
  } catch (const Error& error) {
    core_.log(TENON_LOG_DEBUG, error.what());
  }
}

}  // namespace tenon::cuda
