#include "portable/general/lines.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "portable/general/map.h"

namespace tenon::portable {
namespace {

constexpr int64_t kScanChunk = 256;
constexpr int64_t kFirstRun = 16;  // Of a sort, by insertion.

// Scratch whose lines along `dim` are contiguous.
View NewLines(Call& call, const Dims& shape, int dim, TenonDtype dtype) {
  Dims order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + dim, order.begin() + dim + 1, order.end());
  return call.Scratch(shape, dtype, order);
}

}  // namespace

void Scan(Call& call, TenonDtype compute, Reducer reducer, const View& out, const View& in,
          int dim) {
  if (in.count() == 0) return;
  const int64_t length = in.shape[dim], chunks = CeilDiv(length, kScanChunk);
  const Dims shape = With(in.shape, dim, chunks);
  const auto pass = [&](const View& to, const View& carries, bool totals_only) {
    Map(call, compute, shape, Body("lines.cl", "SCAN"),
        {Ref("in", Starts(in, dim)), Ref("out", Starts(to, dim)),
         Ref("carries", Starts(carries, dim)), Coordinate("chunk", shape, dim),
         Long("length", length), Long("in_step", in.strides[dim]),
         Long("out_step", to.strides[dim]), Long("totals_only", totals_only),
         Define("CHUNK_LENGTH", kScanChunk), DefineReducer(reducer)},
        std::min(length, kScanChunk));
  };
  if (chunks == 1) return pass(out, out, false);
  const View carries = NewLines(call, shape, dim, Wide(compute));
  pass(carries, carries, true);
  Scan(call, compute, reducer, carries, carries, dim);
  pass(out, carries, false);
  call.Release(carries);
}

Sorted Sort(Call& call, const View& in, int dim, bool descending, int64_t limit) {
  const int64_t length = in.shape[dim];
  const auto fresh = [&] {
    return Sorted{NewLines(call, in.shape, dim, TENON_INT64),
                  NewLines(call, in.shape, dim, TENON_INT64)};
  };
  Sorted now = fresh(), next = length > kFirstRun ? fresh() : Sorted();
  Dims shape = With(in.shape, dim, CeilDiv(length, kFirstRun));
  Map(call, Wide(in.dtype), shape, Body("lines.cl", "SORT_RUNS"),
      {Ref("keys", Starts(now.keys, dim)), Ref("order", Starts(now.order, dim)),
       Ref("in", Starts(in, dim)), Coordinate("run", shape, dim), Long("length", length),
       Long("in_step", in.strides[dim]), Long("flip", descending ? -1 : 0),
       Define("RUN_LENGTH", kFirstRun)},
      4 * kFirstRun);
  // Only the first `limit` of each run can matter, so a short topk takes linear time.
  for (int64_t width = kFirstRun; width < length; width *= 2) {
    const int64_t wanted = std::min({2 * width, limit, length});
    const int64_t piece = std::clamp<int64_t>(wanted, 1, call.serial() ? 1024 : 16);
    const int64_t pieces = CeilDiv(wanted, piece);
    shape[dim] = CeilDiv(length, 2 * width) * pieces;
    Map(call, TENON_INT64, shape, Body("lines.cl", "SORT_MERGE"),
        {Ref("keys", Starts(next.keys, dim)), Ref("order", Starts(next.order, dim)),
         Ref("old_keys", Starts(now.keys, dim)), Ref("old_order", Starts(now.order, dim)),
         Coordinate("job", shape, dim), Long("length", length), Long("width", width),
         Long("limit", limit), Long("piece", piece), Long("pieces", pieces)},
        4 * piece);
    std::swap(now, next);
  }
  call.Release(next.keys);
  call.Release(next.order);
  return {now.keys.Narrowed(dim, 0, limit), now.order.Narrowed(dim, 0, limit)};
}

View LinesFor(const View& table, const Dims& shape, int dim) {
  return table.As(With(shape, dim, 1), table.strides);
}

// The indices of each line are sorted, and the first of each run of equal ones combines the run.
void Scatter(Call& call, const Scattering& s) {
  const View& values = s.values;
  if (values.count() == 0) return;
  const int dim = s.dim;
  const int64_t length = values.shape[dim];
  // An index that is repeated across columns, as an embedding's is, is sorted only once.
  View index = s.index;
  for (int d = 0; d < index.rank(); ++d) {
    if (d != dim && index.strides[d] == 0) index.shape[d] = 1;
  }
  const View checked = NewLines(call, With(index.shape, dim, length), dim, TENON_INT64);
  Compute(call, TENON_INT64, checked, "checked(fault, index, size, wrap)",
          {Index("index", index), Long("size", s.table.shape[dim]), Long("wrap", s.wrap),
           BadIndex(call)});
  const Sorted sorted = Sort(call, checked, dim, /*descending=*/false, length);
  Operands operands = {Ref("table", LinesFor(s.table, values.shape, dim)),
                       Ref("values", Starts(values, dim)),
                       Ref("keys", Starts(sorted.keys, dim)),
                       Ref("order", Starts(sorted.order, dim)),
                       Coordinate("first", values.shape, dim),
                       Long("length", length),
                       Long("table_step", s.table.strides[dim]),
                       Long("values_step", values.strides[dim]),
                       Long("includes_table", s.includes_table),
                       Long("averages", s.averages)};
  // It is never read, but puts the loops in the values' order.
  operands.insert(operands.begin(), Position("layout", values.shape, values.strides));
  if (s.reducer) operands.push_back(DefineReducer(*s.reducer));
  Map(call, Wide(s.table.dtype), values.shape, Body("lines.cl", "SCATTER"), operands, 4);
}

}  // namespace tenon::portable
