// The steps of SyncBatchNorm.
#include "ops/composite/common.h"

namespace tenon {
namespace {

at::DimVector AllButChannels(const Tensor& input) {
  at::DimVector dims{0};
  for (int64_t d = 2; d < input.dim(); ++d) dims.push_back(d);
  return dims;
}

Tensor ByChannel(const Tensor& values, const Tensor& input) {
  TORCH_CHECK(input.dim() >= 2 && values.numel() == input.size(1),
              "Batch norm expected one value for each channel of an input of shape ", input.sizes(),
              ", but got ", values.numel(), ".");
  at::DimVector shape(input.dim(), 1);
  shape[1] = values.numel();
  return values.reshape(shape);
}

Tensor Gain(const Tensor& invstd, MaybeTensor weight) {
  return Has(weight) ? invstd * *weight : invstd;
}

Two BatchNormStats(const Tensor& input, double eps) {
  const Tensor x = Wide(input), mean = x.mean(AllButChannels(x));
  return {mean, ((x - ByChannel(mean, x)).square().mean(AllButChannels(x)) + eps).rsqrt()};
}

Two GatherStatsWithCounts(const Tensor& /*input*/, const Tensor& means, const Tensor& invstds,
                          MaybeTensor running_mean, MaybeTensor running_var, double momentum,
                          double eps, const Tensor& counts) {
  const Tensor n = counts.to(means.scalar_type()).unsqueeze(1), total = n.sum();
  const Tensor mean = (means * n).sum(0) / total;
  // A rank with no samples reports an invstd of 0.
  const Tensor variances = (invstds.pow(-2) - eps).masked_fill(n == 0, 0);
  const Tensor squares = ((variances + (means - mean).square()) * n).sum(0);
  if (Has(running_mean))
    running_mean->copy_(Wide(*running_mean) * (1 - momentum) + mean * momentum);
  if (Has(running_var)) {
    running_var->copy_(Wide(*running_var) * (1 - momentum) + squares / (total - 1) * momentum);
  }
  return {mean, (squares / total + eps).rsqrt()};
}

Two GatherStats(const Tensor& input, const Tensor& means, const Tensor& invstds,
                MaybeTensor running_mean, MaybeTensor running_var, double momentum, double eps,
                int64_t count) {
  return GatherStatsWithCounts(input, means, invstds, running_mean, running_var, momentum, eps,
                               means.new_full({means.size(0)}, count));
}

Tensor BatchNormApply(const Tensor& input, MaybeTensor weight, MaybeTensor bias, const Tensor& mean,
                      const Tensor& invstd, double /*eps*/) {
  const Tensor y = (Wide(input) - ByChannel(mean, input)) * ByChannel(Gain(invstd, weight), input);
  return (Has(bias) ? y + ByChannel(*bias, input) : y).to(input.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor, Tensor> BatchNormBackwardReduce(
    const Tensor& grad_out, const Tensor& input, const Tensor& mean, const Tensor& invstd,
    MaybeTensor weight, bool wants_input, bool wants_weight, bool wants_bias) {
  const Tensor grad = Wide(grad_out), sum = grad.sum(AllButChannels(input));
  const Tensor moment = (grad * (Wide(input) - ByChannel(mean, input))).sum(AllButChannels(input));
  const at::ScalarType dtype = Has(weight) ? weight->scalar_type() : sum.scalar_type();
  return {wants_input ? sum : Tensor(), wants_input ? moment : Tensor(),
          wants_weight ? (moment * invstd).to(dtype) : Tensor(),
          wants_bias ? sum.to(dtype, /*non_blocking=*/false, /*copy=*/true) : Tensor()};
}

Tensor BatchNormBackwardApply(const Tensor& grad_out, const Tensor& input, const Tensor& mean,
                              const Tensor& invstd, MaybeTensor weight, const Tensor& sum,
                              const Tensor& moment, const Tensor& counts) {
  const Tensor total = counts.sum();
  const Tensor centred = Wide(input) - ByChannel(mean, input);
  const Tensor grad = Wide(grad_out) - ByChannel(sum / total, input) -
                      centred * ByChannel(invstd.square() * moment / total, input);
  return (grad * ByChannel(Gain(invstd, weight), input)).to(input.scalar_type());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("batch_norm_stats", BatchNormStats);
  m.impl("batch_norm_gather_stats", GatherStats);
  m.impl("batch_norm_gather_stats_with_counts", GatherStatsWithCounts);
  m.impl("batch_norm_backward_reduce", BatchNormBackwardReduce);
  m.impl("batch_norm_backward_elemt", BatchNormBackwardApply);
  WithOutOverload<BatchNormApply>(m, "batch_norm_elemt", "batch_norm_elemt.out");
}

}  // namespace
}  // namespace tenon
