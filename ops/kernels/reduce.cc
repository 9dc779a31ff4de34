// Reductions, running sums, softmax and the negative log likelihood.
#include <ATen/OpMathType.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/_log_softmax_backward_data_meta_dispatch.h>
#include <ATen/ops/_log_softmax_meta_dispatch.h>
#include <ATen/ops/_softmax_backward_data_meta_dispatch.h>
#include <ATen/ops/_softmax_meta_dispatch.h>
#include <ATen/ops/all_meta_dispatch.h>
#include <ATen/ops/amax_meta_dispatch.h>
#include <ATen/ops/amin_meta_dispatch.h>
#include <ATen/ops/any_meta_dispatch.h>
#include <ATen/ops/argmax_meta_dispatch.h>
#include <ATen/ops/cumsum_meta_dispatch.h>
#include <ATen/ops/linalg_vector_norm_meta_dispatch.h>
#include <ATen/ops/mean_meta_dispatch.h>
#include <ATen/ops/nll_loss_backward_meta_dispatch.h>
#include <ATen/ops/nll_loss_forward_meta_dispatch.h>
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

// ATen converts the input to the result's dtype first, which matters only if that changes a value.
Tensor ConvertedFor(const Tensor& out, const Tensor& in) {
  const ScalarType from = in.scalar_type(), to = out.scalar_type();
  if (!IsIn(from, kAnyDtype) || !IsIn(to, kAnyDtype) || in.is_complex() != out.is_complex())
    return {};
  const bool exact =
      at::promoteTypes(from, to) == to && in.is_floating_point() == out.is_floating_point();
  return exact ? in : in.to(to);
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

int32_t Wrapped(int64_t dim, const Tensor& tensor) { return at::maybe_wrap_dim(dim, tensor.dim()); }

bool RunningSum(const Tensor& self, int64_t dim, MaybeDtype dtype, Tensor out) {
  meta::cumsum_outf(self, dim, dtype, out);
  if (self.dim() == 0 || self.numel() == 0 || !IsIn(out.scalar_type(), kNumbers)) return false;
  const Tensor in = ConvertedFor(out, self);
  if (!in.defined() || !Writable(out) || !(Apart(out, in) || SameView(out, in))) return false;
  KernelCall call(out.device());
  return call.Run(&TenonKernels::scan,
                  {.out = call.Out(out), .in = call.In(in), .dim = Wrapped(dim, in)});
}

const AdapterTable kScan(TENON_KERNEL(scan), {{"cumsum.out", Typed(RunningSum)}});

bool SoftmaxTakes(const Tensor& in, const Tensor& out) {
  return in.dim() > 0 && in.numel() > 0 && IsIn(in.scalar_type(), kFloats) &&
         in.dtype() == out.dtype() && in.sizes() == out.sizes() && Writable(out, {in});
}

template <auto check, int logarithm>
bool Softmax(const Tensor& self, int64_t dim, bool half_to_float, Tensor out) {
  if (half_to_float || !SoftmaxTakes(self, check(self, dim, false, out))) return false;
  KernelCall call(out.device());
  return call.Run(&TenonKernels::softmax, {.dim = Wrapped(dim, self),
                                           .logarithm = logarithm,
                                           .out = call.Out(out),
                                           .in = call.In(self)});
}

template <auto check, int logarithm>
bool SoftmaxBackward(const Tensor& grad, const Tensor& result, int64_t dim, ScalarType dtype,
                     Tensor out) {
  check(grad, result, dim, dtype, out);
  if (!SoftmaxTakes(grad, out) || !SoftmaxTakes(result, out)) return false;
  KernelCall call(out.device());
  const TenonTensor* grad_in = call.Out(out);
  return call.Run(&TenonKernels::softmax_backward, {.dim = Wrapped(dim, grad),
                                                    .logarithm = logarithm,
                                                    .out = call.In(result),
                                                    .grad_out = call.In(grad),
                                                    .grad_in = grad_in});
}

const AdapterTable kSoftmax(TENON_KERNEL(softmax),
                            {{"_softmax.out", Typed(Softmax<meta::_softmax_outf, 0>)},
                             {"_log_softmax.out", Typed(Softmax<meta::_log_softmax_outf, 1>)}});
const AdapterTable kSoftmaxBackward(
    TENON_KERNEL(softmax_backward),
    {{"_softmax_backward_data.out", Typed(SoftmaxBackward<meta::_softmax_backward_data_outf, 0>)},
     {"_log_softmax_backward_data.out",
      Typed(SoftmaxBackward<meta::_log_softmax_backward_data_outf, 1>)}});

bool LossTakes(const Tensor& self, const Tensor& target, const Tensor& weight, int64_t reduction) {
  return self.dim() == 2 && self.numel() > 0 && IsIn(self.scalar_type(), kFloats) &&
         target.dim() == 1 && target.dtype() == at::kLong &&
         (!weight.defined() || (weight.dim() == 1 && weight.dtype() == self.dtype())) &&
         0 <= reduction && reduction < at::Reduction::END;
}

bool RunLoss(const Tensor& self, const Tensor& target, const Tensor& weight, int64_t reduction,
             int64_t ignore_index, const Tensor& out, const Tensor& total_weight) {
  const ScalarType wide = at::toOpMathType(self.scalar_type());
  const Tensor rows =
      reduction == at::Reduction::None ? out : NewTensor(self, target.sizes(), wide);
  const Tensor weights = NewTensor(self, target.sizes(), wide);
  KernelCall call(out.device());
  if (!call.Run(&TenonKernels::loss, {.out = call.Out(rows),
                                      .row_weight = call.Out(weights),
                                      .in = call.In(self),
                                      .target = call.In(target),
                                      .weight = call.In(weight),
                                      .ignore_index = ignore_index})) {
    return false;
  }
  if (reduction == at::Reduction::None) {
    total_weight.zero_();
    return true;
  }
  const Tensor total = weights.sum(), sum = rows.sum();
  total_weight.copy_(total);
  out.copy_(reduction == at::Reduction::Mean ? sum.div(total) : sum);
  return true;
}

bool LossInto(const Tensor& self, const Tensor& target, const Tensor& weight, int64_t reduction,
              int64_t ignore_index, Tensor out, Tensor total_weight) {
  if (!LossTakes(self, target, weight, reduction)) return false;
  meta::nll_loss_forward_outf(self, target, weight, reduction, ignore_index, out, total_weight);
  return Writable(out, {self, target, weight}) &&
         Writable(total_weight, {self, target, weight, out}) &&
         RunLoss(self, target, weight, reduction, ignore_index, out, total_weight);
}

// The total weight stays in float32, as on the CPU's routes: float16 counts only to 65,504.
std::optional<std::tuple<Tensor, Tensor>> Loss(const Tensor& self, const Tensor& target,
                                               const Tensor& weight, int64_t reduction,
                                               int64_t ignore_index) {
  Tensor out = self.new_empty({0}), narrow_total = self.new_empty({});
  if (!LossTakes(self, target, weight, reduction)) return {};
  meta::nll_loss_forward_outf(self, target, weight, reduction, ignore_index, out, narrow_total);
  const Tensor total = NewTensor(self, {}, at::toOpMathType(self.scalar_type()));
  if (!RunLoss(self, target, weight, reduction, ignore_index, out, total)) return {};
  return std::tuple(out, total);
}

bool LossBackward(const Tensor& grad, const Tensor& self, const Tensor& target,
                  const Tensor& weight, int64_t reduction, int64_t ignore_index,
                  const Tensor& total_weight, Tensor out) {
  if (!LossTakes(self, target, weight, reduction) || grad.dtype() != self.dtype() ||
      !total_weight.is_floating_point() || total_weight.dim() != 0) {
    return false;
  }
  meta::nll_loss_backward_outf(grad, self, target, weight, reduction, ignore_index, total_weight,
                               out);
  if (!Writable(out, {grad, target, weight})) return false;
  const Tensor rows =
      (reduction == at::Reduction::Mean ? grad.div(total_weight) : grad).expand(target.sizes());
  KernelCall call(out.device());
  const TenonTensor* grad_in = call.Out(out);
  return call.Run(&TenonKernels::loss_backward, {.target = call.In(target),
                                                 .weight = call.In(weight),
                                                 .ignore_index = ignore_index,
                                                 .grad_out = call.In(rows),
                                                 .grad_in = grad_in});
}

const AdapterTable kLoss(TENON_KERNEL(loss), {{"nll_loss_forward", Typed(Loss)},
                                              {"nll_loss_forward.output", Typed(LossInto)}});
const AdapterTable kLossBackward(TENON_KERNEL(loss_backward),
                                 {{"nll_loss_backward.grad_input", Typed(LossBackward)}});

}  // namespace
}  // namespace tenon
