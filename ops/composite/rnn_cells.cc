// Fused operators that PyTorch and libraries call on any device but the CPU, because CUDA has them.
// Each is composed of operators that have routes.
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <tuple>

namespace tenon {
namespace {

using at::Tensor;
using MaybeTensor = const std::optional<Tensor>&;
using Two = std::tuple<Tensor, Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

bool Has(MaybeTensor tensor) { return tensor.has_value() && tensor->defined(); }

Tensor Plus(const Tensor& x, MaybeTensor y) { return Has(y) ? x + *y : x; }

// CUDA's kernels compute in float32 and round once.
Tensor Wide(const Tensor& x) {
  return at::isReducedFloatingType(x.scalar_type()) ? x.to(at::kFloat) : x;
}

// ---- Dropout. The CPU's kernel takes no generator, and would draw from the CPU's.

Two DropWith(const Tensor& input, double keep, std::optional<at::Generator> generator,
             at::ScalarType mask_dtype) {
  const Tensor mask = at::empty_like(input, mask_dtype).bernoulli_(keep, std::move(generator));
  return {(input * mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

Two NativeDropout(const Tensor& input, double p, std::optional<bool> train) {
  TORCH_CHECK(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  if (!train.value_or(true)) return {input.clone(), at::empty_like(input, at::kBool).fill_(true)};
  return DropWith(input, 1 - p, std::nullopt, at::kBool);
}

Two FusedDropout(const Tensor& input, double keep, std::optional<at::Generator> generator) {
  return DropWith(input, keep, std::move(generator), at::kByte);
}

Tensor MaskedScale(const Tensor& input, const Tensor& mask, double scale) {
  return (input * mask).mul_(scale);
}

// ---- Recurrent cells. The workspace holds what backward needs, side by side.

// `count` gates side by side, each of the shape of `state`.
void CheckGates(const Tensor& gates, int64_t count, const Tensor& state) {
  TORCH_CHECK(state.dim() == 2 && state.size(1) > 0 && gates.dim() == 2 &&
                  gates.size(0) == state.size(0) && gates.size(1) == count * state.size(1),
              "A fused recurrent cell expected ", count, " gates for a state of shape ",
              state.sizes(), ", but got gates of shape ", gates.sizes(), ".");
}

Three LstmCell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& cx,
               MaybeTensor input_bias, MaybeTensor hidden_bias) {
  CheckGates(input_gates, 4, cx);
  CheckGates(hidden_gates, 4, cx);
  const auto gates =
      Plus(Plus(Wide(input_gates) + hidden_gates, input_bias), hidden_bias).chunk(4, 1);
  const Tensor in = gates[0].sigmoid(), forget = gates[1].sigmoid();
  const Tensor cell = gates[2].tanh(), out = gates[3].sigmoid();
  const Tensor cy = forget * cx + in * cell;
  const at::ScalarType dtype = input_gates.scalar_type();
  return {(out * cy.tanh()).to(dtype), cy.to(dtype), at::cat({in, forget, cell, out}, 1).to(dtype)};
}

Three LstmCellBackward(MaybeTensor grad_hy, MaybeTensor grad_cy, const Tensor& cx, const Tensor& cy,
                       const Tensor& workspace, bool has_bias) {
  if (!Has(grad_hy) && !Has(grad_cy)) return {};
  CheckGates(workspace, 4, cx);
  const auto gates = Wide(workspace).chunk(4, 1);
  const Tensor &in = gates[0], &forget = gates[1], &cell = gates[2], &out = gates[3];
  const Tensor squashed = Wide(cy).tanh();
  const Tensor grad_h = Has(grad_hy) ? Wide(*grad_hy) : at::zeros_like(squashed);
  const Tensor grad_c = Plus(at::tanh_backward(grad_h * out, squashed), grad_cy);
  const Tensor grad_gates =
      at::cat({at::sigmoid_backward(grad_c * cell, in), at::sigmoid_backward(grad_c * cx, forget),
               at::tanh_backward(grad_c * in, cell), at::sigmoid_backward(grad_h * squashed, out)},
              1);
  const at::ScalarType dtype = workspace.scalar_type();
  return {grad_gates.to(dtype), (grad_c * forget).to(dtype),
          has_bias ? grad_gates.sum(0).to(dtype) : Tensor()};
}

Two GruCell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& hx,
            MaybeTensor input_bias, MaybeTensor hidden_bias) {
  CheckGates(input_gates, 3, hx);
  CheckGates(hidden_gates, 3, hx);
  const auto x = Plus(Wide(input_gates), input_bias).chunk(3, 1);
  const auto h = Plus(Wide(hidden_gates), hidden_bias).chunk(3, 1);
  const Tensor reset = (x[0] + h[0]).sigmoid(), update = (x[1] + h[1]).sigmoid();
  const Tensor fresh = (x[2] + reset * h[2]).tanh();
  const at::ScalarType dtype = input_gates.scalar_type();
  return {(fresh + update * (hx - fresh)).to(dtype),
          at::cat({reset, update, fresh, Wide(hx), h[2]}, 1).to(dtype)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> GruCellBackward(const Tensor& grad_hy,
                                                                   const Tensor& workspace,
                                                                   bool has_bias) {
  CheckGates(workspace, 5, grad_hy);
  const auto saved = Wide(workspace).chunk(5, 1);
  const Tensor &reset = saved[0], &update = saved[1], &fresh = saved[2];
  const Tensor &hx = saved[3], &hidden_fresh = saved[4];
  const Tensor grad = Wide(grad_hy);
  const Tensor grad_fresh = at::tanh_backward(grad - grad * update, fresh);
  const Tensor grad_reset = at::sigmoid_backward(grad_fresh * hidden_fresh, reset);
  const Tensor grad_update = at::sigmoid_backward(grad * (hx - fresh), update);
  const Tensor grad_input = at::cat({grad_reset, grad_update, grad_fresh}, 1);
  const Tensor grad_hidden = at::cat({grad_reset, grad_update, grad_fresh * reset}, 1);
  const at::ScalarType dtype = workspace.scalar_type();
  return {grad_input.to(dtype), grad_hidden.to(dtype), (grad * update).to(dtype),
          has_bias ? grad_input.sum(0).to(dtype) : Tensor(),
          has_bias ? grad_hidden.sum(0).to(dtype) : Tensor()};
}

// ---- The steps of SyncBatchNorm.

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

// ---- Depthwise convolution.

Tensor Depthwise(const Tensor& input, const Tensor& weight, at::IntArrayRef kernel_size,
                 const std::optional<Tensor>& bias, at::IntArrayRef stride, at::IntArrayRef padding,
                 at::IntArrayRef dilation) {
  return at::convolution(input, weight, bias, stride, padding, dilation, /*transposed=*/false,
                         at::DimVector(kernel_size.size(), 0), /*groups=*/input.size(1));
}

// ---- Products of 16-bit matrices with a float32 result.

void CheckResultDtype(const Tensor& a, const Tensor& b, at::ScalarType result) {
  const at::ScalarType dtype = a.scalar_type();
  TORCH_CHECK(dtype == b.scalar_type(), "input dtypes must be the same, but got ", dtype, " and ",
              b.scalar_type());
  TORCH_CHECK(result == dtype || (result == at::kFloat && at::isReducedFloatingType(dtype)),
              "out_dtype must be the inputs' dtype, or float32 for 16-bit inputs, but got ", result,
              " for ", dtype);
}

template <auto product>
Tensor ProductAs(const Tensor& a, const Tensor& b, at::ScalarType dtype) {
  CheckResultDtype(a, b, dtype);
  return product(a.to(dtype), b.to(dtype));
}

template <auto product>
Tensor AddProductAs(const Tensor& bias, const Tensor& a, const Tensor& b, at::ScalarType dtype,
                    const at::Scalar& beta, const at::Scalar& alpha) {
  CheckResultDtype(a, b, dtype);
  return product(bias.to(dtype), a.to(dtype), b.to(dtype), beta, alpha);
}

// The out= overload of one of the above.
template <auto function, typename = decltype(function)>
struct WithOut;
template <auto function, typename... Parameters>
struct WithOut<function, Tensor (*)(Parameters...)> {
  static Tensor& Run(Parameters... arguments, Tensor& out) {
    const Tensor result = function(arguments...);
    TORCH_CHECK(out.dtype() == result.dtype() && out.device() == result.device(),
                "Expected out to be ", result.dtype(), " on ", result.device(), ", but got ",
                out.dtype(), " on ", out.device());
    out.resize_(result.sizes());
    return out.copy_(result);
  }
};

template <auto function>
void WithOutOverload(torch::Library& m, const char* name, const char* out_name) {
  m.impl(name, function);
  m.impl(out_name, WithOut<function>::Run);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("native_dropout", NativeDropout);
  m.impl("_fused_dropout", FusedDropout);
  m.impl("_masked_scale", MaskedScale);
  m.impl("_thnn_fused_lstm_cell", LstmCell);
  m.impl("_thnn_fused_lstm_cell_backward_impl", LstmCellBackward);
  m.impl("_thnn_fused_gru_cell", GruCell);
  m.impl("_thnn_fused_gru_cell_backward", GruCellBackward);
  m.impl("batch_norm_stats", BatchNormStats);
  m.impl("batch_norm_gather_stats", GatherStats);
  m.impl("batch_norm_gather_stats_with_counts", GatherStatsWithCounts);
  m.impl("batch_norm_backward_reduce", BatchNormBackwardReduce);
  m.impl("batch_norm_backward_elemt", BatchNormBackwardApply);
  m.impl("_conv_depthwise2d", Depthwise);
  m.impl("conv_depthwise3d", Depthwise);
  WithOutOverload<BatchNormApply>(m, "batch_norm_elemt", "batch_norm_elemt.out");
  WithOutOverload<ProductAs<at::_ops::mm::call>>(m, "mm.dtype", "mm.dtype_out");
  WithOutOverload<ProductAs<at::_ops::bmm::call>>(m, "bmm.dtype", "bmm.dtype_out");
  WithOutOverload<AddProductAs<at::_ops::addmm::call>>(m, "addmm.dtype", "addmm.dtype_out");
  WithOutOverload<AddProductAs<at::_ops::baddbmm::call>>(m, "baddbmm.dtype", "baddbmm.dtype_out");
}

}  // namespace
}  // namespace tenon
