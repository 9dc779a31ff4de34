#include "portable/general/normalise.h"

#include <algorithm>

#include "portable/general/rows.h"

namespace tenon::portable {
namespace {

Operand TermCount(const Normalisation& norm) {
  return Number("count", double(norm.in.count()) / std::max<int64_t>(norm.rstd.count(), 1));
}

constexpr std::string_view kAverage = "put(out, 0, total / count);";
constexpr std::string_view kSquare = "(x - mean) * (x - mean)";
constexpr std::string_view kNormalised = "(x - mean) * rstd * weight + bias";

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
  Reduce(call, compute, shape, kept, {Reducer::kSum, kSquare, finish}, operands);
}

void Normalise(Call& call, const Normalisation& norm, const View& out, const View& bias) {
  Compute(call, Wide(norm.in.dtype), out, kNormalised,
          {In("x", norm.in), InOr("mean", norm.mean, 0), In("rstd", norm.rstd),
           InOr("weight", norm.weight, 1), InOr("bias", bias, -0.0)});
}

void MeasureAndNormalise(Call& call, const Normalisation& norm, double epsilon, const View& out,
                         const View& bias) {
  Operands operands = {In("x", norm.in), InOr("weight", norm.weight, 1), InOr("bias", bias, -0.0),
                       TermCount(norm), Number("epsilon", epsilon)};
  std::vector<Statistic> statistics = {
      {"mean", Reducer::kSum, "x", "total / count", norm.mean},
      {"rstd", Reducer::kSum, kSquare, "1 / sqrt(total / count + epsilon)", norm.rstd}};
  if (!norm.mean) {
    statistics.erase(statistics.begin());
    operands.push_back(Number("mean", 0));
  }
  MapRows(call, Wide(norm.in.dtype), out, norm.rstd.shape, statistics, kNormalised, operands);
}

void NormaliseBackward(Call& call, const Normalisation& norm, const View& grad,
                       const NormGradients& grads, bool measured) {
  const TenonDtype compute = Wide(norm.in.dtype);
  const Dims &shape = norm.in.shape, &kept = norm.rstd.shape;
  Operands operands = {In("grad", grad), In("x", norm.in), InOr("mean", norm.mean, 0),
                       In("rstd", norm.rstd)};
  // In a batch norm the parameters' gradients are the very sums that the input's needs.
  const bool shares =
      measured && grads.in && norm.mean && grads.weight && grads.bias && grads.weight.shape == kept;
  const auto sum = [&](const View& out, std::string_view term, Operands of) {
    of.push_back(Ref("gradient", out));
    if (shares) {
      return Reduced(call, compute, shape, kept,
                     {Reducer::kSum, term, "put(gradient, 0, total); put(out, 0, total);"}, of);
    }
    if (out)
      Reduce(call, compute, shape, out.shape, {Reducer::kSum, term, "put(gradient, 0, total);"},
             of);
    return View();
  };
  const View of_weight = sum(grads.weight, "grad * (x - mean) * rstd", operands);
  const View of_bias = sum(grads.bias, "grad", {In("grad", grad)});
  if (!grads.in) return;
  operands.insert(operands.end(), {InOr("weight", norm.weight, 1), TermCount(norm)});
  if (!measured) return Compute(call, compute, grads.in, "grad * weight * rstd", operands);
  if (shares) {
    operands.insert(operands.end(), {In("of_weight", of_weight), In("of_bias", of_bias),
                                     Number("share", double(norm.rstd.count()) / norm.in.count())});
    return Compute(call, compute, grads.in,
                   "rstd * weight * (grad - (of_bias + (x - mean) * rstd * of_weight) * share)",
                   operands);
  }
  std::vector<Statistic> statistics = {
      {"level", Reducer::kSum, "grad * weight", "total / count"},
      {"along", Reducer::kSum, "grad * weight * (x - mean) * rstd", "total / count"}};
  if (!norm.mean) {
    statistics.erase(statistics.begin());
    operands.push_back(Number("level", 0));
  }
  MapRows(call, compute, grads.in, kept, statistics,
          "rstd * (grad * weight - level - (x - mean) * rstd * along)", operands);
}

}  // namespace tenon::portable
