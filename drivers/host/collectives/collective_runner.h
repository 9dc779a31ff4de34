// The collectives themselves, run by one thread of each rank at a time.
//
// They advance in steps: fill your slot, pass a barrier, read theirs. Where the kernel lets ranks
// read each other's memory, large buffers skip the slots: one copy, and two barriers
// whatever the size. A batch runs as if each rank's parts of its entries lay end to end.
#ifndef TENON_DRIVERS_HOST_COLLECTIVES_COLLECTIVE_RUNNER_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_COLLECTIVE_RUNNER_H_

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "drivers/host/collectives/collective.h"
#include "drivers/host/collectives/lockstep.h"
#include "drivers/host/collectives/reduce.h"
#include "drivers/host/collectives/store_tuner.h"

namespace tenon::host {

class CollectiveRunner {
 public:
  explicit CollectiveRunner(SharedMemory& shared)
      : shared_(shared),
        rank_(shared.rank()),
        world_(shared.world()),
        lockstep_(shared),
        inputs_(world_),
        tables_(world_) {}

  // `caller` is null on a thread of the driver's own, which takes no signals and has no pool. After
  // a throw the group is unusable.
  void Run(const Collective& collective, const TenonCore* caller);

 private:
  // Where a range of the parts meets an entry, in elements.
  struct Piece {
    size_t index;
    const Entry& entry;
    uint64_t at, length;  // In a part of the entry.
    uint64_t offset;      // In the range.
  };

  template <typename Visit>
  void ForEachPiece(uint64_t begin, uint64_t length, Visit visit) const;
  // Visits the pieces from `begin` on, each no longer than `most`, on the caller's pool.
  template <typename Visit>
  void InParallel(uint64_t begin, uint64_t most, Visit visit) const;

  void AllReduceAtOnce();
  void RunThroughSlots();
  void RunSteps();
  void BroadcastStep(uint64_t begin, uint64_t length);
  void ScatterStep(uint64_t begin, uint64_t length);
  void GatherStep(uint64_t begin, uint64_t length);

  void RunWithSingleCopy();
  void ReadTables();
  void GatherPiece(int32_t from, const Piece& piece) const;
  void ReduceFromPeers();

  // Where rank `from` keeps what this one gathers, given that rank's entry.
  const char* GatherSource(int32_t from, const Entry& entry, uint64_t at) const;
  // Takes every rank's `values` for this rank's piece.
  void ReducePiece(const Piece& piece, std::vector<Contribution>& inputs) const;
  const Entry& EntryOf(int32_t rank, size_t index) const;
  uint64_t InputSize(int32_t rank) const;

  SharedMemory& shared_;
  const int32_t rank_, world_;
  Lockstep lockstep_;
  std::vector<Contribution> inputs_;
  std::vector<std::vector<Entry>> tables_;  // Each peer's entries, in a batch.
  // By kind and by the logarithm of the size, so that each compares like with like.
  std::map<std::pair<Collective::Kind, int>, StoreTuner> tuners_;
  // Of the collective in progress.
  const Collective* mine_ = nullptr;
  const TenonCore* caller_ = nullptr;
  uint64_t size_ = 0;  // Of an element of the output.
  bool streams_slots_ = false, streams_output_ = false;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_COLLECTIVE_RUNNER_H_
