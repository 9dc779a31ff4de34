#include "portable/general/lines.h"
#include "portable/general/map.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {

void Gather(Call& call, const TenonIndex& args) {
  const View table = Bits(args.table), values = Bits(args.values);
  Compute(call, TENON_INT64, values,
          "(index = checked(fault, index, size, wrap)) < 0 ? 0 : get(table, index * stride)",
          {Ref("table", LinesFor(table, values.shape, args.dim)), Index("index", Parts(args.index)),
           Long("size", table.shape[args.dim]), Long("stride", table.strides[args.dim]),
           Long("wrap", args.wrap), BadIndex(call)});
}

}  // namespace tenon::portable
