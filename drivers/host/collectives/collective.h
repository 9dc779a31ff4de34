// One rank's part in a collective, as the driver keeps it from the call until it has run.
#ifndef TENON_DRIVERS_HOST_COLLECTIVES_COLLECTIVE_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_COLLECTIVE_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "drivers/host/collectives/shared_memory.h"
#include "tenon/ext/batch.h"

namespace tenon::host {

// A pair of buffers. One of them has `total` elements, and is cut into a part of `stride` for each
// rank, of which the last ones may be short or empty.
struct Entry {
  uint64_t Begin(int32_t rank, uint64_t at = 0) const {
    return std::min(rank * stride + std::min(at, stride), total);
  }
  // The length of a rank's piece that starts `at` elements into its part and has at most `limit`.
  uint64_t Length(int32_t rank, uint64_t at = 0, uint64_t limit = UINT64_MAX) const {
    return std::min(Begin(rank + 1) - Begin(rank, at), limit);
  }

  char* out;
  const char* in;
  uint64_t stride, total;
  uint64_t start;  // The sum of the earlier entries' strides.
};

struct Collective {
  enum Kind : int32_t { kAllReduce, kAllGather, kReduceScatter, kBroadcast, kAllToAll };

  // What a rank posts for its peers to read.
  struct Call {
    // The ranks must agree on these.
    CallName name;
    Kind kind;
    TenonDtype dtype;
    int32_t reduction, root;
    uint64_t count;
    uint64_t digest;  // Of a batch's lengths.

    TenonDtype in_dtype;
    double premultiplier;
    // The list is in the rank's own memory. Most have one entry, whose copy saves a read.
    const Entry* entries;
    Entry first;
  };

  // These throw TENON_INVALID for a call that no group of `world` ranks could serve.
  static Collective Of(Kind kind, const TenonCollective& call, int32_t world);
  static Collective Of(Kind kind, const TenonBatch& batch, int32_t world);

  // The length of a rank's parts of all entries, laid end to end.
  uint64_t length() const { return entries.back().start + entries.back().stride; }

  Call call;
  std::vector<Entry> entries;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_COLLECTIVE_H_
