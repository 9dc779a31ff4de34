// Reductions and scans beyond the table's: with indices, products, variance and every norm.
#include <ATen/OpMathType.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/linalg_vector_norm_ops.h>

#include <algorithm>
#include <cmath>

#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

using MaybeDims = const std::optional<Integers>&;
using MaybeDtype = std::optional<ScalarType>;

// The dimensions that a call reduces. None means all.
class Over {
 public:
  Over(const Tensor& self, at::IntArrayRef dims, bool keepdim) : self_(self) {
    const auto listed = at::dim_list_to_bitset(dims, self.dim());
    for (int64_t d = 0; d < self.dim(); ++d) {
      const bool reduced = dims.empty() || listed[d];
      kept_.push_back(reduced ? 1 : self.size(d));
      if (keepdim || !reduced) shape_.push_back(kept_.back());
      if (reduced) terms *= self.size(d);
    }
  }

  Tensor NewResult(ScalarType dtype) const { return NewTensor(self_, shape_, dtype); }
  Dims kept() const { return DimsOf(kept_); }
  // Of a tensor from NewResult.
  View Kept(const Tensor& result) const {
    return ViewOf(result).As(kept(), drivers::DenseStrides(kept()));
  }

  // The term knows the input as `x`.
  void Reduce(Call& call, TenonDtype compute, const Reduction& reduction, const Tensor& out,
              Operands more = {}) const {
    more.insert(more.begin(), {In("x", self_), Ref("out", Kept(out))});
    Dims reduced = DimsOf(self_.sizes());
    for (size_t d = 0; d < reduced.size(); ++d) reduced[d] = kept_[d] == 1 ? reduced[d] : 1;
    if (reduction.indexed) more.push_back(Position("index", reduced));
    portable::Reduce(call, compute, DimsOf(self_.sizes()), kept(), reduction, more);
  }

  Maybe Result(ScalarType dtype, const Reduction& reduction, const Operands& more = {}) const {
    const Tensor out = NewResult(dtype);
    return Made(out, [&](Call& call) {
      Reduce(call, std::max(Wide(self_), Wide(out)), reduction, out, more);
    });
  }

  int64_t terms = 1;

 private:
  Tensor self_;
  at::DimVector kept_, shape_;
};

Integers Listed(std::optional<int64_t> dim) { return dim ? Integers{*dim} : Integers(); }

template <Reducer reducer>
std::optional<Two> ExtremeAlong(const Tensor& self, int64_t dim, bool keepdim) {
  const Over over(self, dim, keepdim);
  if (!Is(self, kReals) || over.terms == 0) return {};
  const Tensor values = over.NewResult(self.scalar_type()), indices = over.NewResult(at::kLong);
  return Made(Two(values, indices), [&](Call& call) {
    over.Reduce(call, Wide(self),
                {reducer, "x", "put(out, 0, total); put_long(indices, 0, best);", true}, values,
                {Ref("indices", over.Kept(indices))});
  });
}

Maybe ArgMin(const Tensor& self, std::optional<int64_t> dim, bool keepdim) {
  const Over over(self, Listed(dim), keepdim);
  if (!Is(self, kOrdered) || over.terms == 0) return {};
  return over.Result(at::kLong, {Reducer::kMin, "x", "put_long(out, 0, best);", true});
}

std::optional<Two> BothExtremes(const Tensor& self, std::optional<int64_t> dim, bool keepdim) {
  if (!Is(self, kReals) || Over(self, Listed(dim), keepdim).terms == 0) return {};
  return Two(self.amin(Listed(dim), keepdim), self.amax(Listed(dim), keepdim));
}

// The input of a sum or product, converted as ATen converts it. Undefined if no kernel takes that.
std::pair<Tensor, ScalarType> Terms(const Tensor& self, MaybeDtype given) {
  const ScalarType dtype = given.value_or(Is(self, kBits) ? at::kLong : self.scalar_type());
  const bool takes = Is(self, kReals) && IsIn(dtype, kOrdered);
  return {takes ? ConvertedFor(NewTensor(self, {0}, dtype), self) : Tensor(), dtype};
}

Maybe Total(const Reduction& reduction, const Tensor& self, at::IntArrayRef dims, bool keepdim,
            MaybeDtype given) {
  const auto [in, dtype] = Terms(self, given);
  return in.defined() ? Over(in, dims, keepdim).Result(dtype, reduction) : std::nullopt;
}

Maybe Product(const Tensor& self, MaybeDtype dtype) {
  return Total({Reducer::kProduct, "x"}, self, {}, false, dtype);
}
Maybe ProductAlong(const Tensor& self, int64_t dim, bool keepdim, MaybeDtype dtype) {
  return Total({Reducer::kProduct, "x"}, self, dim, keepdim, dtype);
}
Maybe NanSum(const Tensor& self, MaybeDims dims, bool keepdim, MaybeDtype dtype) {
  if (self.is_floating_point() && dtype && !at::isFloatingType(*dtype)) return {};
  return Total({Reducer::kSum, "x == x ? x : 0"}, self, dims.value_or(Integers()), keepdim, dtype);
}

// The calls that the table's adapter leaves: with no terms, or a 16-bit result of wider terms.
bool OtherMean(const Tensor& self, MaybeDims dims, bool keepdim, MaybeDtype dtype,
               const Tensor& out) {
  const bool narrows = at::isReducedFloatingType(out.scalar_type()) && self.dtype() != out.dtype();
  if ((self.numel() > 0 && !narrows) || !Is(self, dtype ? kReals : kFloats) || !Is(out, kFloats) ||
      out.dtype() != dtype.value_or(self.scalar_type())) {
    return false;
  }
  const Over over(self, dims.value_or(Integers()), keepdim);
  const Maybe mean =
      over.Result(out.scalar_type(), {Reducer::kSum, "x", "put(out, 0, total / count);"},
                  {Number("count", double(over.terms))});
  if (!mean || (out.numel() > 0 && out.sizes() != mean->sizes())) return false;
  return out.resize_(mean->sizes()).copy_(*mean).defined();
}

template <bool all>
Maybe Truth(const Tensor& self, MaybeDims dims, bool keepdim) {
  if (!Is(self, kReals)) return {};
  const ScalarType dtype = self.dtype() == at::kByte ? at::kByte : at::kBool;
  if (dims && dims->empty()) return self.ne(0).to(dtype);
  return Over(self, dims.value_or(Integers()), keepdim)
      .Result(dtype, {all ? Reducer::kMin : Reducer::kMax, "x != 0", "put(out, 0, total > 0);"});
}

Maybe CountNonzero(const Tensor& self, const Integers& dims) {
  return Is(self, kAnyDtype) ? std::optional(self.ne(0).sum(dims)) : std::nullopt;
}

std::optional<bool> Equal(const Tensor& self, const Tensor& other) {
  if (!Is(self, kAnyDtype) || !Is(other, kAnyDtype)) return {};
  return self.sizes() == other.sizes() && self.eq(other).all().item<bool>();
}

// In two passes, since a mean of squares would cancel.
template <bool takes_root>
std::optional<Two> SpreadAndMean(const Tensor& self, MaybeDims dims,
                                 const std::optional<Scalar>& correction, bool keepdim) {
  const Over over(self, dims.value_or(Integers()), keepdim);
  if (!Is(self, kFloats) || (correction && correction->isComplex())) return {};
  const double freedom = over.terms - correction.value_or(1).toDouble();
  if (freedom <= 0) {
    TORCH_WARN(takes_root ? "std" : "var", "(): degrees of freedom is <= 0. The correction should ",
               "be less than the number of terms.");
  }
  const Tensor spread = over.NewResult(self.scalar_type()),
               mean = over.NewResult(self.scalar_type());
  return Made(Two(spread, mean), [&](Call& call) {
    // Measured from the first term, equal terms have their own mean, and so no spread at all.
    const View in = ViewOf(self), first = over.terms > 0 ? in.As(over.kept(), in.strides) : View();
    const View exact = Reduced(call, Wide(self), in.shape, over.kept(),
                               {Reducer::kSum, "x - (fabs(first) < INF ? first : 0)",
                                "const T centre = (fabs(first) < INF ? first : 0) + total / count; "
                                "put(out, 0, centre); put(mean, 0, centre);"},
                               {In("x", in), InOr("first", first, 0), Ref("mean", over.Kept(mean)),
                                Number("count", double(over.terms))});
    over.Reduce(call, Wide(self),
                {Reducer::kSum, "(x - mean) * (x - mean)",
                 takes_root ? "put(out, 0, sqrt(total / count));" : "put(out, 0, total / count);"},
                spread,
                {In("mean", exact), Number("count", over.terms == 0 ? 0 : std::max(freedom, 0.0))});
  });
}

template <bool takes_root>
Maybe Spread(const Tensor& self, MaybeDims dims, const std::optional<Scalar>& correction,
             bool keepdim) {
  const auto both = SpreadAndMean<takes_root>(self, dims, correction, keepdim);
  return both ? std::optional(std::get<0>(*both)) : std::nullopt;
}

// The orders that the table's kernel lacks.
Maybe OtherNorm(const Tensor& self, const Scalar& order, MaybeDims dims, bool keepdim,
                MaybeDtype given) {
  const ScalarType dtype = given.value_or(self.scalar_type());
  if (!Is(self, kFloats) || !IsIn(dtype, kFloats) || order.isComplex() ||
      at::promoteTypes(self.scalar_type(), dtype) != dtype) {
    return {};
  }
  const double p = order.toDouble();
  const Over over(self, dims.value_or(Integers()), keepdim);
  if (p == 0) return over.Result(dtype, {Reducer::kSum, "x != 0"});
  if (over.terms == 0 || (p > 0 && std::isfinite(p))) return {};
  if (std::isinf(p)) return over.Result(dtype, {p > 0 ? Reducer::kMax : Reducer::kMin, "fabs(x)"});
  return over.Result(dtype, {Reducer::kSum, "pow(fabs(x), p)", "put(out, 0, pow(total, 1 / p));"},
                     {Number("p", p)});
}

Maybe NormAs(const Tensor& self, const std::optional<Scalar>& p, const Integers& dims, bool keepdim,
             ScalarType dtype) {
  if (!Is(self, kFloats) || !IsIn(dtype, kFloats) || self.numel() == 0) return {};
  return at::_ops::linalg_vector_norm::call(self.to(dtype), p.value_or(2), dims, keepdim, {});
}
Maybe Norm(const Tensor& self, const std::optional<Scalar>& p, const Integers& dims, bool keepdim) {
  return NormAs(self, p, dims, keepdim, self.scalar_type());
}

Maybe Renorm(const Tensor& self, const Scalar& p, int64_t dim, const Scalar& limit) {
  if (!Is(self, kFloats) || self.dim() < 2 || self.numel() == 0 || p.isComplex() ||
      limit.isComplex() || !(p.toDouble() > 0) || !(limit.toDouble() >= 0)) {
    return {};
  }
  Integers others;
  for (int64_t d = 0; d < self.dim(); ++d) {
    if (d != at::maybe_wrap_dim(dim, self.dim())) others.push_back(d);
  }
  const Tensor norms = at::_ops::linalg_vector_norm::call(self, p, others, true,
                                                          at::toOpMathType(self.scalar_type()));
  const Tensor out = self.new_empty(self.sizes());
  return Made(out, [&](Call& call) {
    Compute(call, Wide(self), ViewOf(out), "norm > limit ? x * (limit / (norm + R(1e-7))) : x",
            {In("x", self), In("norm", norms), Number("limit", limit)});
  });
}

// ---- Scans

template <Reducer reducer>
Maybe Running(const Tensor& self, int64_t dim, MaybeDtype given) {
  const auto [in, dtype] = Terms(self, given);
  if (!in.defined()) return {};
  const Tensor out = NewTensor(in, in.sizes(), dtype);
  return Made(out, [&](Call& call) {
    Scan(call, Wide(out), reducer, LineOf(out), LineOf(in), at::maybe_wrap_dim(dim, in.dim()));
  });
}

// The table's adapter leaves these.
Maybe ShortRunningSum(const Tensor& self, int64_t dim, MaybeDtype dtype) {
  return self.dim() == 0 || self.numel() == 0 ? Running<Reducer::kSum>(self, dim, dtype)
                                              : std::nullopt;
}

Maybe RunningLogSumExp(const Tensor& self, int64_t dim) {
  if (!Is(self, kFloats)) return {};
  const Tensor out = self.new_empty(self.sizes());
  return Made(out, [&](Call& call) {
    // The gradient takes the exponential of these, so their absolute error matters.
    Scan(call, call.has_float64() ? TENON_FLOAT64 : Wide(out), Reducer::kLogSumExp, LineOf(out),
         LineOf(self), at::maybe_wrap_dim(dim, self.dim()));
  });
}

// The index is that of the latest element that was the extreme so far, or NaN.
template <Reducer reducer>
bool RunningExtreme(const Tensor& self, const Tensor& values, const Tensor& indices, int64_t dim) {
  if (!Is(self, kReals) || !Alike(self, values) || !IsAbsentOr(indices, self.sizes(), at::kLong) ||
      !Writable(values, {self, indices}) || !Apart(indices, self)) {
    return false;
  }
  return Run({values, indices}, [&](Call& call) {
    const View in = LineOf(self), extremes = LineOf(values), places = LineOf(indices);
    dim = at::maybe_wrap_dim(dim, self.dim());
    Scan(call, Wide(self), reducer, extremes, in, dim);
    Map(call, Wide(self), in.shape, {"put_long(out, 0, x == best || x != x ? i : 0);"},
        {Ref("out", places), In("x", in), In("best", extremes), Coordinate("i", in.shape, dim)});
    Scan(call, TENON_INT64, Reducer::kMax, places, places, dim);
  });
}

const PortableTable kReductions("Reductions and scans",
                                {
                                    {"max.dim", Typed(ExtremeAlong<Reducer::kMax>)},
                                    {"min.dim", Typed(ExtremeAlong<Reducer::kMin>)},
                                    {"argmin", Typed(ArgMin)},
                                    {"aminmax", Typed(BothExtremes)},
                                    {"prod", Typed(Product)},
                                    {"prod.dim_int", Typed(ProductAlong)},
                                    {"nansum", Typed(NanSum)},
                                    {"mean.out", Typed(OtherMean)},
                                    {"all.dims", Typed(Truth<true>)},
                                    {"any.dims", Typed(Truth<false>)},
                                    {"count_nonzero.dim_IntList", Typed(CountNonzero)},
                                    {"equal", Typed(Equal)},
                                    {"var.correction", Typed(Spread<false>)},
                                    {"std.correction", Typed(Spread<true>)},
                                    {"var_mean.correction", Typed(SpreadAndMean<false>)},
                                    {"std_mean.correction", Typed(SpreadAndMean<true>)},
                                    {"linalg_vector_norm", Typed(OtherNorm)},
                                    {"norm.ScalarOpt_dim", Typed(Norm)},
                                    {"norm.ScalarOpt_dim_dtype", Typed(NormAs)},
                                    {"renorm", Typed(Renorm)},
                                    {"cumsum", Typed(ShortRunningSum)},
                                    {"cumprod", Typed(Running<Reducer::kProduct>)},
                                    {"_logcumsumexp", Typed(RunningLogSumExp)},
                                    {"_cummax_helper", Typed(RunningExtreme<Reducer::kMax>)},
                                    {"_cummin_helper", Typed(RunningExtreme<Reducer::kMin>)},
                                });

}  // namespace
}  // namespace tenon::portable
