// Scans, sorts and scatters along one dimension. They are passes of Map, so they need no atomics
// and give the same bits on every run.
#ifndef TENON_PORTABLE_GENERAL_LINES_H_
#define TENON_PORTABLE_GENERAL_LINES_H_

#include <optional>

#include "portable/general/reduce.h"

namespace tenon::portable {

// Inclusive. `out` may be `in`.
void Scan(Call& call, TenonDtype compute, Reducer reducer, const View& out, const View& in,
          int dim);

// Both are int64 scratch, with the input's shape but for `dim`, which has the size `limit`.
struct Sorted {
  View keys;  // In the order of the values, and equal where those are. Integers are their own keys.
  View order;  // Where each was along `dim`.
};
// The first `limit` of each line in a stable sort, for which NaN is the largest value.
Sorted Sort(Call& call, const View& in, int dim, bool descending, int64_t limit);

// `table`, `index` and `values` are as in TenonIndex, but real, and `index` may need broadcasting.
struct Scattering {
  View table, index, values;
  int dim;
  bool wrap = false;
  std::optional<Reducer> reducer;  // None: the last of the duplicates wins.
  bool includes_table = true;      // Whether an element that is hit is a term too.
  bool averages = false;
};
// Each element of the table is rounded once.
void Scatter(Call& call, const Scattering& scattering);

// The part of `table` that goes with values of `shape`, with each line along `dim` at its start.
View LinesFor(const View& table, const Dims& shape, int dim);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_GENERAL_LINES_H_
