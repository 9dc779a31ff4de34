// Which keys each query of an attention call sees.
#ifndef TENON_DRIVERS_COMMON_ATTENTION_H_
#define TENON_DRIVERS_COMMON_ATTENTION_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "tenon/driver.h"

namespace tenon::drivers {

// With zeros in the fields that its maker did not know of. A driver of minor 0 that wraps another
// may pass on a copy of what it knows, whose `size` is still the core's.
inline TenonAttention Complete(const TenonAttention* args, int32_t minor = TENON_ABI_MINOR) {
  TenonAttention all{};
  const size_t known = minor == 0 ? offsetof(TenonAttention, lower_right) : sizeof(all);
  std::memcpy(&all, args, std::min(args->size, known));
  return all;
}

// Whether a complete call has anything that ABI 1.0 had not.
inline bool UsesAdditions(const TenonAttention& call) {
  return call.lower_right != 0 || call.window != nullptr || call.sequences != nullptr ||
         call.dropout != nullptr;
}

struct Range {
  int64_t size() const { return end - begin; }

  int64_t begin, end;
};

// Queries and keys that attend to no others.
struct Sequence {
  // With the `causal`, `lower_right` and `window` of the call, of which it reads nothing else.
  static Sequence Of(const TenonAttention& call, Range queries, Range keys) {
    const int64_t diagonal = call.lower_right != 0 ? keys.size() - queries.size() : 0;
    int64_t low = -queries.size(), high = keys.size();
    if (call.window != nullptr) {
      low = diagonal + call.window->low;
      high = diagonal + call.window->high;
    }
    return {queries, keys, low, call.causal != 0 ? std::min(high, diagonal) : high};
  }

  // The keys that any of `count` queries sees. Queries and keys count from the sequence's first.
  Range KeysSeen(int64_t first, int64_t count = 1) const {
    const int64_t begin = std::clamp<int64_t>(first + low, 0, keys.size());
    return {begin, low > high ? begin : std::clamp(first + count + high, begin, keys.size())};
  }

  Range queries, keys;
  int64_t low, high;  // Query l sees keys l + low to l + high.
};

// A call that is not packed has one.
inline std::vector<Sequence> SequencesOf(const TenonAttention& call, int64_t queries,
                                         int64_t keys) {
  if (call.sequences == nullptr) return {Sequence::Of(call, {0, queries}, {0, keys})};
  const int64_t *q = call.sequences->query_starts, *k = call.sequences->key_starts;
  std::vector<Sequence> all;
  all.reserve(call.sequences->count);
  for (int64_t n = 0; n < call.sequences->count; ++n) {
    all.push_back(Sequence::Of(call, {q[n], q[n + 1]}, {k[n], k[n + 1]}));
  }
  return all;
}

}  // namespace tenon::drivers

#endif  // TENON_DRIVERS_COMMON_ATTENTION_H_
