// One rank of a group. A collective runs on its caller's thread if the caller may block and nothing
// is ahead of it, and otherwise on a thread that starts with the first such call.
#ifndef TENON_DRIVERS_HOST_COLLECTIVES_COMMUNICATOR_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_COMMUNICATOR_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "drivers/host/collectives/collective_runner.h"
#include "drivers/host/collectives/exchanges.h"
#include "drivers/host/collectives/shared_memory.h"
#include "drivers/host/runtime/stream.h"
#include "tenon/driver.h"

namespace tenon::host {

class Communicator {
 public:
  Communicator(const TenonCore* core, const TenonGroup& group, bool single_copy);

  int32_t world() const { return shared_->world(); }
  void Submit(const TenonLaunch& launch, Collective collective, bool may_block);
  void Submit(const TenonLaunch& launch, const TenonExchange& call);
  void Abort(const char* reason);
  void ThrowIfFailed() const { shared_->ThrowIfFailed(); }
  // Leaves the group and ends the threads. It must come before the destructor.
  void Close();
  bool inherited() const { return shared_->inherited(); }

 private:
  struct Queued {
    Collective collective;
    std::string label;
    Completions earlier;
    std::shared_ptr<Completion> completion;
  };

  void CheckUsable() const;
  std::optional<Error> Run(const Collective& collective, const char* label,
                           const Completions& earlier, const TenonCore* caller);
  void Serve();

  const TenonCore* core_;
  const std::shared_ptr<SharedMemory> shared_;
  CollectiveRunner runner_;
  Exchanges exchanges_;
  std::mutex mutex_;
  std::condition_variable wanted_;
  std::deque<Queued> queue_;  // The first stays here while it runs.
  std::atomic<bool> caller_is_running_ = false;
  uint64_t queued_ = 0;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_COMMUNICATOR_H_
