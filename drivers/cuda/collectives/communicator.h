// One rank's NCCL communicators for a group.
//
// NCCL runs the calls on one of its communicators one after another, so a group has three, each on
// a stream of its own. Such a pair is a lane. One is for collectives, one for messages to higher
// ranks and one for messages to lower ranks. Collectives then pass a waiting message, and ranks
// that all send before they receive cannot form a cycle.
//
// NCCL allows no abort while another thread is inside one of its calls. So its communicators are
// non-blocking, callers poll them, and a thread of the group's own does the aborting. That thread
// also looks for asynchronous errors and for work that has outlasted the group's timeout.
#ifndef TENON_DRIVERS_CUDA_COLLECTIVES_COMMUNICATOR_H_
#define TENON_DRIVERS_CUDA_COLLECTIVES_COMMUNICATOR_H_

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "drivers/cuda/collectives/nccl_library.h"
#include "drivers/cuda/kernels/support/call.h"

namespace tenon::cuda {

enum LaneName { kCollectiveLane, kUpwardLane, kDownwardLane, kLaneCount };
using LaneIds = std::array<ncclUniqueId, kLaneCount>;

constexpr int LanesOf(int world) { return world > 1 ? kLaneCount : 1; }
constexpr LaneName LaneBetween(int from, int to) { return from < to ? kUpwardLane : kDownwardLane; }

class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  // Makes NCCL's calls for one piece of work. They progress together.
  using Calls = std::function<void(ncclComm_t, cudaStream_t)>;

  struct Part {
    LaneName lane;
    Calls calls;
    std::function<void(cudaStream_t)> then;  // Optional: more work, before the lane's next.
  };

  // The group's GPU must be current.
  Communicator(TenonContext& context, const TenonGroup& group);
  ~Communicator();

  // Waits for the other ranks. Whether or not it throws, Close must follow.
  void Connect(const LaneIds& ids);
  // Queues the parts side by side, as one piece of work on the call's stream.
  void Run(Call& call, const std::vector<Part>& parts);
  // Fails all pending and later work, unless there has been a failure already. Does not block.
  void Fail(const Error& error);
  void ThrowIfFailed();
  // Gives NCCL a moment to let go of its resources, and leaves it to finish alone.
  void Close();

  const int rank, world;
  Fault* const fault;  // A kernel posts here to fail the group.

 private:
  using Clock = std::chrono::steady_clock;

  struct Work {
    std::shared_ptr<CUevent_st> ready, end;
    std::shared_ptr<Failures> failures;
    uint64_t ticket;
    std::string label;
    std::optional<Clock::time_point> started;
  };

  struct Lane {
    std::mutex turn;     // Keeps a call's steps together. CUDA may block while it is held.
    std::mutex in_nccl;  // Guards `comm`, and is given up promptly after a failure.
    ncclComm_t comm = nullptr;
    cudaStream_t stream = nullptr;
    std::deque<Work> pending;  // Guarded by the communicator's mutex.
    std::deque<Work> watched;  // What the group's own thread has taken from `pending`.
  };

  void Issue(Lane& lane, const Calls& calls);
  void Await(const char* what, const std::function<bool()>& done);
  void Preconnect();
  void Track(Lane& lane, Work work);
  bool IsOverdue(Clock::time_point start) const;

  // The group's own thread.
  void Watch();
  void Collect(Lane& lane);
  void Inspect(Lane& lane);
  bool PostFailure();
  void Release(Lane& lane, bool idle) const;

  const TenonCore& core_;
  const int gpu_;
  const int64_t timeout_ns_;
  char* const preconnect_bytes_;  // A byte for each rank, in mapped memory that need not be freed.
  std::array<Lane, kLaneCount> lanes_;

  std::mutex mutex_;  // Never held across a call of CUDA, which a stuck collective may block.
  std::condition_variable changed_;
  std::optional<Error> failure_;  // Set once.
  bool watched_ = false;
};

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COLLECTIVES_COMMUNICATOR_H_
