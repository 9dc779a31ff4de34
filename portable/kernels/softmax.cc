#include <algorithm>

#include "portable/general/map.h"
#include "portable/general/reduce.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {

void Softmax(Call& call, const TenonSoftmax& args) {
  const View in = args.in, out = args.out;
  const TenonDtype compute = std::max(Wide(in.dtype), Wide(out.dtype));
  const Dims kept = With(in.shape, args.dim, 1);
  Operands operands = {In("x", in)};
  operands.push_back(
      In("top", Reduced(call, compute, in.shape, kept, {Reducer::kMax, "x"}, operands)));
  const Reduction sum = {Reducer::kSum, "exponential(x - top)",
                         args.logarithm ? "put(out, 0, log(total));" : "put(out, 0, total);"};
  operands.push_back(In("sum", Reduced(call, compute, in.shape, kept, sum, operands)));
  Compute(call, compute, out, args.logarithm ? "x - top - sum" : "exponential(x - top) / sum",
          operands);
}

void SoftmaxBackward(Call& call, const TenonSoftmax& args) {
  const View result = args.out, grad_in = args.grad_in;
  const TenonDtype compute = std::max(Wide(result.dtype), Wide(grad_in.dtype));
  Operands operands = {In("grad", args.grad_out), In("y", result)};
  operands.push_back(
      In("sum", Reduced(call, compute, result.shape, With(result.shape, args.dim, 1),
                        {Reducer::kSum, args.logarithm ? "grad" : "grad * y"}, operands)));
  Compute(call, compute, grad_in,
          args.logarithm ? "grad - exponential(y) * sum" : "y * (grad - sum)", operands);
}

}  // namespace tenon::portable
