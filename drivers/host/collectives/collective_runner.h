// The collectives themselves, run by one thread of each rank at a time.
//
// They advance in steps: fill your slot, pass a barrier, read theirs. Steps alternate between two
// slots, so one barrier a step is enough. Where the kernel lets ranks read each other's memory,
// large buffers skip the slots: one copy, and two or three barriers whatever the size.
#ifndef TENON_DRIVERS_HOST_COLLECTIVES_COLLECTIVE_RUNNER_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_COLLECTIVE_RUNNER_H_

#include <cstdint>
#include <vector>

#include "drivers/host/collectives/reduce.h"
#include "drivers/host/collectives/shared_memory.h"
#include "tenon/driver.h"

namespace tenon::host {

// One rank's part in a collective. It is posted for the peers to compare with theirs.
struct Collective {
  enum Kind : int32_t { kAllReduce, kAllGather, kReduceScatter, kBroadcast, kAllToAll };

  // Throws TENON_INVALID for a call that no group of `world` ranks could serve.
  static Collective Of(Kind kind, const TenonCollective& call, int32_t world);

  // What the ranks must agree on.
  CallName name;
  Kind kind;
  TenonDtype dtype;
  int32_t reduction, root;
  uint64_t count;

  char* out;
  const char* in;
  double premultiplier;
};

class CollectiveRunner {
 public:
  explicit CollectiveRunner(SharedMemory& shared) : shared_(shared), inputs_(shared.world()) {}

  // `interrupted` is null on a thread of the driver's own. After a throw the group is unusable.
  void Run(const Collective& collective, int32_t (*interrupted)());

 private:
  // A buffer of `total` bytes, cut into one part a rank. The last ones may be short or empty.
  struct Parts {
    uint64_t Begin(int32_t rank, uint64_t at = 0) const;
    // The length of a rank's piece that starts `at` bytes into its part and has at most `limit`.
    uint64_t Length(int32_t rank, uint64_t at = 0, uint64_t limit = UINT64_MAX) const;
    uint64_t stride, total;
  };

  void RunThroughSlots(const Parts& parts);
  void AllReduceAtOnce(uint64_t bytes);
  void BroadcastStep(uint64_t at, uint64_t length);
  // Points `inputs_` at every rank's piece for this one.
  void ScatterStep(const Parts& parts, uint64_t at, uint64_t piece);
  void GatherStep(const char* mine, const Parts& parts, uint64_t at, uint64_t piece);

  void RunWithSingleCopy(const Parts& parts);
  void ReduceFromPeers(char* out, const Parts& parts);

  void ReduceInputs(char* out, uint64_t bytes);
  // Waits until every rank has finished this step.
  void Barrier();
  void AwaitPeers();
  bool AllArrived() const;
  std::optional<Error> FirstAbsence() const;
  void CompareCalls() const;
  const Collective& Posted(int32_t rank) const;

  SharedMemory& shared_;
  uint64_t collectives_ = 0, steps_ = 0;
  std::vector<Contribution> inputs_;
  std::vector<char> fetched_;
  // Of the collective in progress.
  const Collective* mine_ = nullptr;
  int32_t (*interrupted_)() = nullptr;
  bool compared_ = false;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_COLLECTIVE_RUNNER_H_
