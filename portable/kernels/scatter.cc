#include "portable/general/lines.h"
#include "portable/general/map.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {

void ScatterKernel(Call& call, const TenonIndex& args) {
  const View index = Parts(args.index);
  const bool wrap = args.wrap != 0;
  if (args.accumulate) {
    return Scatter(call,
                   {Parts(args.table), index, Parts(args.values), args.dim, wrap, Reducer::kSum});
  }
  const View table = Bits(args.table), values = Bits(args.values);
  // Duplicates that raced could each win one part of a complex number.
  if (call.deterministic() || drivers::IsComplex(args.table->dtype)) {
    return Scatter(call, {table, index, values, args.dim, wrap});
  }
  Map(call, TENON_INT64, values.shape,
      {"index = checked(fault, index, size, wrap); if (index >= 0) put(table, index * stride, x);"},
      {In("x", values), Ref("table", LinesFor(table, values.shape, args.dim)),
       Index("index", index), Long("size", table.shape[args.dim]),
       Long("stride", table.strides[args.dim]), Long("wrap", wrap), BadIndex(call)});
}

}  // namespace tenon::portable
