// The distances between all pairs of two sets of points.
#include <ATen/ExpandUtils.h>

#include <cmath>

#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

// [..., P, R, M] for points [..., P, M] and [..., R, M].
std::optional<Integers> PairsOf(const Tensor& x, const Tensor& y, double p) {
  if (!Is(x, kFloats) || y.dtype() != x.dtype() || x.dim() < 2 || y.dim() < 2 || !(p >= 0) ||
      x.size(-1) != y.size(-1) || x.size(-1) == 0) {
    return {};
  }
  return at::infer_size(x.unsqueeze(-2).sizes(), y.unsqueeze(-3).sizes());
}

Operands Points(const Tensor& x, const Tensor& y, double p) {
  return {In("x", x.unsqueeze(-2)), In("y", y.unsqueeze(-3)), Number("p", p)};
}

Reduction NormOf(double p) {
  if (p == 0) return {Reducer::kSum, "x - y != 0"};
  if (p == 1) return {Reducer::kSum, "fabs(x - y)"};
  if (p == 2) return {Reducer::kSum, "(x - y) * (x - y)", "put(out, 0, sqrt(total));"};
  if (std::isinf(p)) return {Reducer::kMax, "fabs(x - y)"};
  return {Reducer::kSum, "pow(fabs(x - y), p)", "put(out, 0, pow(total, 1 / p));"};
}

std::string_view SlopeOf(double p) {
  if (p == 0) return "0";
  if (p == 1) return "grad * sign_of(x - y)";
  if (p == 2) return "norm == 0 ? 0 : grad * (x - y) / norm";
  if (std::isinf(p)) return "fabs(x - y) == norm ? grad * sign_of(x - y) : 0";
  return "x == y || norm == 0 ? 0 : grad * sign_of(x - y) * pow(fabs(x - y) / norm, p - 1)";
}

// Adds up over dimension `dim` of the pairs, counted from the end.
Maybe OverPairs(const Tensor& like, const Integers& pairs, int dim, const Reduction& reduction,
                const std::function<Operands()>& make) {
  Integers shape = pairs;
  shape.erase(shape.end() + dim);
  const Tensor out = like.new_empty(shape);
  return Made(out, [&](Call& call) {
    const View to = ViewOf(out.unsqueeze(dim));
    Operands operands = make();
    operands.push_back(Ref("out", to));
    Reduce(call, Wide(like), DimsOf(pairs), to.shape, reduction, operands);
  });
}

Maybe Distances(const Tensor& x, const Tensor& y, double p, std::optional<int64_t> mode) {
  const auto pairs = PairsOf(x, y, p);
  if (!pairs || mode.value_or(0) < 0 || mode > 2) return {};
  return OverPairs(x, *pairs, -1, NormOf(p), [&] { return Points(x, y, p); });
}

Maybe DistancesBackward(const Tensor& grad, const Tensor& x, const Tensor& y, double p,
                        const Tensor& norms) {
  const auto pairs = PairsOf(x, y, p);
  if (!pairs || !Alike(grad, norms) ||
      !IsAbsentOr(grad, at::IntArrayRef(*pairs).slice(0, pairs->size() - 1), x.scalar_type())) {
    return {};
  }
  return OverPairs(x, *pairs, -2, {Reducer::kSum, SlopeOf(p)}, [&] {
    Operands operands = Points(x, y, p);
    operands.insert(operands.end(),
                    {In("grad", grad.unsqueeze(-1)), In("norm", norms.unsqueeze(-1))});
    return operands;
  });
}

const PortableTable kDistances("Distances", {
                                                {"_cdist_forward", Typed(Distances)},
                                                {"_cdist_backward", Typed(DistancesBackward)},
                                            });

}  // namespace
}  // namespace tenon::portable
