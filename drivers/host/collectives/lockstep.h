// Keeps a group's ranks in step through a collective, and names the one that is absent or that made
// another call.
#ifndef TENON_DRIVERS_HOST_COLLECTIVES_LOCKSTEP_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_LOCKSTEP_H_

#include <cstdint>
#include <optional>

#include "drivers/host/collectives/collective.h"
#include "drivers/host/collectives/shared_memory.h"

namespace tenon::host {

class Lockstep {
 public:
  explicit Lockstep(SharedMemory& shared) : shared_(shared) {}

  // Posts this rank's call, which the next barrier compares. `interrupted` may be null.
  void Begin(const Collective& collective, int32_t (*interrupted)());
  // Waits until every rank has finished this step.
  void Barrier() {
    Arrive();
    Await();
  }
  // Its halves, between which a rank may do what needs no peer.
  void Arrive();
  void Await();
  bool AllArrived() const;
  // In all barriers so far.
  Clock::duration waited() const { return waited_; }
  // A peer's is valid after a barrier.
  const Collective::Call& Posted(int32_t rank) const;

  // Steps alternate between two slots, so one barrier a step is enough. This rank fills the first
  // before a barrier, and reads the second after it.
  char* SlotToFill() const { return shared_.slot(shared_.rank(), steps_ + 1); }
  const char* FilledSlot(int32_t rank) const { return shared_.slot(rank, steps_); }

 private:
  void AwaitPeers();
  std::chrono::nanoseconds Spin() const;
  std::optional<Error> FirstAbsence() const;
  void CompareCalls() const;

  SharedMemory& shared_;
  uint64_t collectives_ = 0, steps_ = 0;
  Clock::duration waited_{};
  // Of the collective in progress.
  int32_t (*interrupted_)() = nullptr;
  bool compared_ = false;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_LOCKSTEP_H_
