#include <algorithm>
#include <string>

#include "portable/general/map.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {
namespace {

// Runs `statements` for each row, with `target` checked and -1 where it is ignored, and its
// `weight`.
void ForEachRow(Call& call, TenonDtype compute, const TenonLoss& args, const View& matrix,
                std::string_view statements, Operands operands) {
  const View target = args.target, weights = args.weight;
  operands.insert(operands.end(),
                  {Ref("row", matrix.Selected(1, 0)), Long("row_step", matrix.strides[1]),
                   Index("target", target), Long("ignored", args.ignore_index),
                   Long("classes", matrix.shape[1]), BadIndex(call)});
  std::string code = "target = target == ignored ? -1 : checked(fault, target, classes, 0); ";
  if (weights) {
    operands.insert(operands.end(), {Ref("weights", weights.Selected(0, 0)),
                                     Long("weights_step", weights.strides[0])});
    code += "const T weight = target < 0 ? 0 : get(weights, target * weights_step); ";
  } else {
    code += "const T weight = target >= 0; ";
  }
  Map(call, compute, target.shape, {code.append(statements)}, operands);
}

}  // namespace

void Loss(Call& call, const TenonLoss& args) {
  ForEachRow(call, std::max(Wide(args.in->dtype), Wide(args.out->dtype)), args, args.in,
             "put(out, 0, target < 0 ? 0 : -weight * get(row, target * row_step)); "
             "put(row_weight, 0, weight);",
             {Ref("out", args.out), Ref("row_weight", args.row_weight)});
}

void LossBackward(Call& call, const TenonLoss& args) {
  const TenonDtype compute = std::max(Wide(args.grad_in->dtype), Wide(args.grad_out->dtype));
  Compute(call, compute, args.grad_in, "x", {Number("x", 0)});
  ForEachRow(call, compute, args, args.grad_in,
             "if (target >= 0) put(row, target * row_step, -weight * grad);",
             {In("grad", args.grad_out)});
}

}  // namespace tenon::portable
