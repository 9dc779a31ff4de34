// The collectives, as steps of a pipeline.
//
// Ranks talk to each other directly: at distance d, rank r sends to r + d and receives from r - d.
// A reduction gives each rank a shard, which it reduces in a fixed order and then hands out. So
// every rank gets the same bits, and no value is rounded on its way, as it would be in a ring.
#ifndef TENON_DISTRIBUTED_TRANSPORT_GLOO_ALGORITHMS_H_
#define TENON_DISTRIBUTED_TRANSPORT_GLOO_ALGORITHMS_H_

#include <c10/util/FunctionRef.h>

#include <vector>

#include "distributed/transport/gloo/fold.h"
#include "distributed/transport/gloo/pipeline.h"

namespace tenon {

// One for each rank.
using Regions = std::vector<Region>;

// It runs one collective at a time, on the caller's thread. Once a call has returned or thrown,
// nothing touches its regions. An output may be this rank's own input, and overlaps no other.
class Algorithms {
 public:
  explicit Algorithms(Wire& wire)
      : wire_(wire),
        rank_(wire.rank()),
        world_(wire.world()),
        greetings_(Greeting::BufferBytes(world_)) {}

  // As evenly as whole items allow.
  Regions Split(const Region& whole, size_t item_size) const;

  void AllToAll(const Intent& intent, const Regions& outs, const Regions& ins);
  void Broadcast(Intent intent, const Region& data, int root);
  void ReduceScatter(const Intent& intent, const Fold& fold, const Region& out, const Regions& ins);
  // `expected` is empty for a rank that sends nothing to this one, and else this rank's own input.
  void ReduceScatter(const Intent& intent, const Fold& fold, const Region& out, const Regions& ins,
                     const Regions& expected);
  // `out` is empty on a rank that takes no result.
  void AllReduce(Intent intent, const Fold& fold, const Region& out, const Region& in);

 private:
  // Adds the steps that leave one piece of this rank's shard in `result`.
  using Collect = c10::function_ref<void(size_t piece, Held& result)>;

  int To(int distance) const { return (rank_ + distance) % world_; }
  int From(int distance) const { return (rank_ + world_ - distance) % world_; }
  void AddMoves(Pipeline& pipeline, size_t piece, const Regions& outs, const Regions& ins) const;
  void AddReduction(Pipeline& pipeline, const Greeting& greeting, const Fold& fold, size_t piece,
                    const Region& out, const Regions& ins, const Regions& expected, Held* result);
  void CollectAndSpread(Pipeline& pipeline, const Greeting& greeting, const Regions& outs,
                        size_t pieces, Collect collect) const;
  void ReduceWhole(const Intent& intent, const Fold& fold, const Region& out, const Region& in);
  Held Conclude(const Fold& fold, const Region& out, size_t bytes);
  char* Total(const Fold& fold);

  Wire& wire_;
  const int rank_, world_;
  BufferPool greetings_, pieces_{kPieceBytes};
  Buffer total_;
  size_t total_widening_ = 0;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_GLOO_ALGORITHMS_H_
