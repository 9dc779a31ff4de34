// Sums, means, extremes and vector norms.
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/all_meta_dispatch.h>
#include <ATen/ops/amax_meta_dispatch.h>
#include <ATen/ops/amin_meta_dispatch.h>
#include <ATen/ops/any_meta_dispatch.h>
#include <ATen/ops/argmax_meta_dispatch.h>
#include <ATen/ops/linalg_vector_norm_meta_dispatch.h>
#include <ATen/ops/mean_meta_dispatch.h>
#include <ATen/ops/sum_meta_dispatch.h>

#include <cmath>

#include "ops/kernels/common.h"

namespace tenon {
namespace {

namespace meta = at::meta;
using MaybeDims = const std::optional<Integers>&;
using MaybeDtype = std::optional<ScalarType>;

// No dims means all of them. `out` may have the reduced ones or lack them.
bool Reduce(int op, Dtypes dtypes, const Tensor& in, at::IntArrayRef dims, const Tensor& out,
            double p = 0) {
  if (!in.defined() || !IsIn(in.scalar_type(), dtypes) || !Writable(out, {in})) return false;
  if (in.numel() == 0) {
    const bool has_identity = op == TENON_REDUCE_SUM || op == TENON_REDUCE_NORM ||
                              op == TENON_REDUCE_ANY || op == TENON_REDUCE_ALL;
    return has_identity && Fill(out, op == TENON_REDUCE_ALL ? 1 : 0);
  }
  const auto listed = at::dim_list_to_bitset(dims, in.dim());
  at::DimVector shape(in.dim(), 1), strides(in.dim(), 1);
  for (int64_t d = 0, kept = 0; d < in.dim(); ++d) {
    if (dims.empty() || listed[d]) continue;
    shape[d] = in.size(d);
    strides[d] = out.stride(out.dim() == in.dim() ? d : kept++);
  }
  KernelCall call(out.device());
  return call.Run(
      &TenonKernels::reduce,
      {.op = op, .out = call.Reshaped(call.Out(out), shape, strides), .in = call.In(in), .p = p});
}

bool Sum(const Tensor& self, MaybeDims dims, bool keepdim, MaybeDtype dtype, Tensor out) {
  meta::sum_outf(self, dims.value_or(Integers()), keepdim, dtype, out);
  return Reduce(TENON_REDUCE_SUM, kAnyDtype, ConvertedFor(out, self), dims.value_or(Integers()),
                out);
}

bool Mean(const Tensor& self, MaybeDims dims, bool keepdim, MaybeDtype dtype, Tensor out) {
  meta::mean_outf(self, dims.value_or(Integers()), keepdim, dtype, out);
  // For a 16-bit result, ATen reads the input as float32.
  if (at::isReducedFloatingType(out.scalar_type()) && self.dtype() != out.dtype()) return false;
  return Reduce(TENON_REDUCE_MEAN, kFloats, ConvertedFor(out, self), dims.value_or(Integers()),
                out);
}

template <auto check, int op>
bool Extreme(const Tensor& self, const Integers& dims, bool keepdim, Tensor out) {
  return Reduce(op, kReals, self, dims, check(self, dims, keepdim, out));
}

template <int op>
std::optional<Tensor> ExtremeOfAll(const Tensor& self) {
  const Tensor out = self.new_empty({});
  return Reduce(op, kReals, self, {}, out) ? std::optional(out) : std::nullopt;
}

bool ArgMax(const Tensor& self, std::optional<int64_t> dim, bool keepdim, Tensor out) {
  meta::argmax_outf(self, dim, keepdim, out);
  return Reduce(TENON_REDUCE_ARGMAX, kOrdered, self, dim ? Integers{*dim} : Integers(), out);
}

template <Tensor& (*check)(const Tensor&, int64_t, bool, Tensor&), int op>
bool Truth(const Tensor& self, int64_t dim, bool keepdim, Tensor out) {
  return Reduce(op, kAnyDtype, self, dim, check(self, dim, keepdim, out));
}

template <Tensor& (*check)(const Tensor&, Tensor&), int op>
bool TruthOfAll(const Tensor& self, Tensor out) {
  return Reduce(op, kAnyDtype, self, {}, check(self, out));
}

bool VectorNorm(const Tensor& self, const Scalar& order, MaybeDims given, bool keepdim,
                MaybeDtype dtype, Tensor out) {
  const Integers dims = given.value_or(Integers());
  meta::linalg_vector_norm_outf(self, order, dims, keepdim, dtype, out);
  const double p = order.toDouble();
  if (!(p > 0) || !IsIn(self.scalar_type(), kFloats)) return false;
  if (std::isfinite(p)) return Reduce(TENON_REDUCE_NORM, kFloats, self, dims, out, p);
  const Tensor sizes = Mapped(TENON_ABS, self.scalar_type(), self.new_empty(self.sizes()), {self});
  return Reduce(TENON_REDUCE_MAX, kFloats, sizes, dims, out);
}

const AdapterTable kReduce(TENON_KERNEL(reduce),
                           {
                               {"sum.IntList_out", Typed(Sum)},
                               {"mean.out", Typed(Mean)},
                               {"amax.out", Typed(Extreme<meta::amax_outf, TENON_REDUCE_MAX>)},
                               {"amin.out", Typed(Extreme<meta::amin_outf, TENON_REDUCE_MIN>)},
                               {"max", Typed(ExtremeOfAll<TENON_REDUCE_MAX>)},
                               {"min", Typed(ExtremeOfAll<TENON_REDUCE_MIN>)},
                               {"argmax.out", Typed(ArgMax)},
                               {"any.out", Typed(Truth<meta::any_outf, TENON_REDUCE_ANY>)},
                               {"all.out", Typed(Truth<meta::all_outf, TENON_REDUCE_ALL>)},
                               {"any.all_out", Typed(TruthOfAll<meta::any_outf, TENON_REDUCE_ANY>)},
                               {"all.all_out", Typed(TruthOfAll<meta::all_outf, TENON_REDUCE_ALL>)},
                               {"linalg_vector_norm.out", Typed(VectorNorm)},
                           });

}  // namespace
}  // namespace tenon
