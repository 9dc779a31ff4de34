#include <algorithm>

#include "portable/general/rows.h"
#include "portable/general/views.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {

void Softmax(Call& call, const TenonSoftmax& args) {
  const View in = args.in, out = args.out;
  const TenonDtype compute = std::max(Wide(in.dtype), Wide(out.dtype));
  MapRows(call, compute, out, With(in.shape, args.dim, 1),
          {{"top", Reducer::kMax, "x"},
           {"sum", Reducer::kSum, "exponential(x - top)", args.logarithm ? "log(total)" : "total"}},
          args.logarithm ? "x - top - sum" : "exponential(x - top) / sum", {In("x", in)});
}

void SoftmaxBackward(Call& call, const TenonSoftmax& args) {
  const View result = args.out, grad_in = args.grad_in;
  const TenonDtype compute = std::max(Wide(result.dtype), Wide(grad_in.dtype));
  MapRows(call, compute, grad_in, With(result.shape, args.dim, 1),
          {{"sum", Reducer::kSum, args.logarithm ? "grad" : "grad * y"}},
          args.logarithm ? "grad - exponential(y) * sum" : "y * (grad - sum)",
          {In("grad", args.grad_out), In("y", result)});
}

}  // namespace tenon::portable
