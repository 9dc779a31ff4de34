// An NCCL communicator, with the stream that its calls run on, one after another.
//
// NCCL allows no abort while another thread is inside one of its calls. So the communicator is
// non-blocking, callers poll it, and a thread of the lane's own does the aborting. That thread also
// connects, and looks for asynchronous errors and for work that has outlasted the group's timeout.
//
// While CUDA loads a kernel, it waits for the running ones, and other threads' calls wait with it.
// Only an abort ends a stuck collective, so the lane's thread makes no call of CUDA between
// connecting and aborting. Another thread tells it how far the work has got.
#ifndef TENON_DRIVERS_CUDA_COLLECTIVES_LANE_H_
#define TENON_DRIVERS_CUDA_COLLECTIVES_LANE_H_

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "drivers/cuda/collectives/health.h"
#include "drivers/cuda/collectives/nccl_library.h"

namespace tenon::cuda {

using Mark = std::shared_ptr<CUevent_st>;
Mark MarkOf(cudaStream_t stream);

class Lane : public std::enable_shared_from_this<Lane> {
 public:
  // Makes NCCL's calls for one piece of work. They progress together.
  using Calls = std::function<void(ncclComm_t, cudaStream_t)>;
  // More work, before the lane's next.
  using Then = std::function<void(cudaStream_t)>;

  struct Plan {
    ncclComm_t made = nullptr;  // By a split. Otherwise the next four describe it.
    ncclUniqueId id = {};
    int rank = 0, world = 0;
    int most_blocks = NCCL_CONFIG_UNDEF_INT;
    // Optional. NCCL connects two ranks at their first message, and that call waits for the peer.
    Calls first_message;
  };

  explicit Lane(std::shared_ptr<Health> health) : health_(std::move(health)) {}
  ~Lane();

  // Starts the lane's thread, and does not wait.
  void Open(Plan plan);
  bool is_open() const { return open_; }

  // These two fail the group if they throw.
  // Queues work behind `ready`, and makes the launch's stream wait for it.
  void Queue(const TenonLaunch& launch, const Mark& ready, const Calls& calls,
             const Then& then = nullptr);
  // Waits for the other ranks. Null for NCCL_SPLIT_NOCOLOR.
  ncclComm_t Split(int color, int rank);

  // For the group's inspector: asks CUDA what has started and ended.
  void Inspect();

 private:
  struct Work {
    Mark ready, end;
    std::shared_ptr<Failures> failures;
    uint64_t ticket;
    std::string label;
    Clock::time_point queued = Clock::now();
    std::optional<Clock::time_point> started;
  };
  using Works = std::deque<std::shared_ptr<Work>>;

  // These three need `in_nccl_`.
  void Issue(const Calls& calls);
  void Settle();
  bool HasSettled();
  void Track(const std::shared_ptr<Work>& work);
  void Blame(const Work& work);

  // The lane's own thread.
  void Keep(const Plan& plan);
  void Connect(const Plan& plan);
  void CheckProgress();
  bool Flush();
  void Release(bool idle);

  const std::shared_ptr<Health> health_;
  std::atomic<bool> open_ = false;
  cudaStream_t stream_ = nullptr;
  std::mutex turn_;  // Keeps a call's steps together. CUDA may block while it is held.

  std::mutex in_nccl_;  // Given up promptly after a failure.
  ncclComm_t comm_ = nullptr;
  ncclComm_t child_ = nullptr;  // NCCL's own thread writes it when a split ends.

  std::mutex mutex_;  // Never held across a call of CUDA.
  Works pending_;
  std::optional<Clock::time_point> queueing_since_;  // Its kernel may run before it is pending.
};

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COLLECTIVES_LANE_H_
