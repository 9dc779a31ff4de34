// The negative log likelihood and its gradient.
#include <ATen/OpMathType.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/nll_loss_backward_meta_dispatch.h>
#include <ATen/ops/nll_loss_forward_meta_dispatch.h>

#include "ops/kernels/common.h"

namespace tenon {
namespace {

namespace meta = at::meta;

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
