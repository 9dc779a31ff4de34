#include "portable/general/normalise.h"

#include <algorithm>

#include "portable/general/reduce.h"

namespace tenon::portable {
namespace {

Operand TermCount(const Normalisation& norm) {
  return Number("count", double(norm.in.count()) / std::max<int64_t>(norm.rstd.count(), 1));
}

constexpr std::string_view kAverage = "put(out, 0, total / count);";

}  // namespace

void Measure(Call& call, const Normalisation& norm, double epsilon, const View& variance) {
  const TenonDtype compute = Wide(norm.in.dtype);
  const Dims &shape = norm.in.shape, &kept = norm.rstd.shape;
  if (norm.mean) {
    Reduce(call, compute, shape, kept, {Reducer::kSum, "x", kAverage},
           {In("x", norm.in), Ref("out", norm.mean), TermCount(norm)});
  }
  Operands operands = {In("x", norm.in), InOr("mean", norm.mean, 0), Ref("rstd", norm.rstd),
                       TermCount(norm), Number("epsilon", epsilon)};
  std::string finish = "put(rstd, 0, 1 / sqrt(total / count + epsilon));";
  if (variance) {
    operands.push_back(Ref("out", variance));
    finish += kAverage;
  }
  Reduce(call, compute, shape, kept, {Reducer::kSum, "(x - mean) * (x - mean)", finish}, operands);
}

void Normalise(Call& call, const Normalisation& norm, const View& out, const View& bias) {
  Compute(call, Wide(norm.in.dtype), out, "(x - mean) * rstd * weight + bias",
          {In("x", norm.in), InOr("mean", norm.mean, 0), In("rstd", norm.rstd),
           InOr("weight", norm.weight, 1), InOr("bias", bias, -0.0)});
}

void NormaliseBackward(Call& call, const Normalisation& norm, const View& grad,
                       const NormGradients& grads, bool measured) {
  const TenonDtype compute = Wide(norm.in.dtype);
  const Dims& shape = norm.in.shape;
  Operands operands = {In("grad", grad), In("x", norm.in), InOr("mean", norm.mean, 0),
                       In("rstd", norm.rstd)};
  if (grads.weight) {
    operands.push_back(Ref("out", grads.weight));
    Reduce(call, compute, shape, grads.weight.shape, {Reducer::kSum, "grad * (x - mean) * rstd"},
           operands);
    operands.pop_back();
  }
  if (grads.bias) {
    Reduce(call, compute, shape, grads.bias.shape, {Reducer::kSum, "x"},
           {In("x", grad), Ref("out", grads.bias)});
  }
  if (!grads.in) return;
  operands.insert(operands.end(), {InOr("weight", norm.weight, 1), TermCount(norm)});
  if (!measured) return Compute(call, compute, grads.in, "grad * weight * rstd", operands);
  const auto average = [&](std::string_view term) {
    return Reduced(call, compute, shape, norm.rstd.shape, {Reducer::kSum, term, kAverage},
                   operands);
  };
  const View level = norm.mean ? average("grad * weight") : View();
  const View along = average("grad * weight * (x - mean) * rstd");
  operands.insert(operands.end(), {InOr("level", level, 0), In("along", along)});
  Compute(call, compute, grads.in, "rstd * (grad * weight - level - (x - mean) * rstd * along)",
          operands);
}

}  // namespace tenon::portable
