#include "portable/general/reduce.h"

#include <algorithm>

#include "portable/general/views.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {

void ReduceKernel(Call& call, const TenonReduce& args) {
  View in = args.in, out = args.out;
  const bool logical = args.op == TENON_REDUCE_ANY || args.op == TENON_REDUCE_ALL;
  const bool adds = args.op == TENON_REDUCE_SUM || args.op == TENON_REDUCE_MEAN;
  const TenonDtype compute = logical || args.op == TENON_REDUCE_ARGMAX
                                 ? Wide(in.dtype)
                                 : std::max(Wide(in.dtype), Wide(out.dtype));
  if (adds && drivers::IsComplex(in.dtype) && drivers::IsComplex(out.dtype)) {
    in = Parts(in), out = Parts(out);
  }
  Operands operands = {In("x", in), Ref("out", out)};
  const auto reduce = [&](const Reduction& reduction) {
    Reduce(call, compute, in.shape, out.shape, reduction, operands);
  };
  switch (args.op) {
    case TENON_REDUCE_SUM:
      return reduce({Reducer::kSum, "x"});
    case TENON_REDUCE_MEAN:
      DeclineUnless(drivers::IsFloating(compute));
      operands.push_back(Number("count", double(in.count()) / out.count()));
      return reduce({Reducer::kSum, "x", "put(out, 0, total / count);"});
    case TENON_REDUCE_MIN:
      return reduce({Reducer::kMin, "x"});
    case TENON_REDUCE_MAX:
      return reduce({Reducer::kMax, "x"});
    case TENON_REDUCE_ARGMAX: {
      Dims reduced = in.shape;
      for (int dim = 0; dim < in.rank(); ++dim) reduced[dim] /= out.shape[dim];
      operands.push_back(Position("index", reduced));
      return reduce({Reducer::kMax, "x", "put_long(out, 0, best);", /*indexed=*/true});
    }
    case TENON_REDUCE_NORM:
      DeclineUnless(drivers::IsFloating(compute));
      if (args.p == 1) return reduce({Reducer::kSum, "fabs(x)"});
      if (args.p == 2) return reduce({Reducer::kSum, "x * x", "put(out, 0, sqrt(total));"});
      operands.push_back(Number("p", args.p));
      return reduce({Reducer::kSum, "pow(fabs(x), p)", "put(out, 0, pow(total, 1 / p));"});
    case TENON_REDUCE_ANY:
      return reduce({Reducer::kMax, "x != 0"});
    case TENON_REDUCE_ALL:
      return reduce({Reducer::kMin, "x != 0"});
    default:
      Decline();
  }
}

}  // namespace tenon::portable
