// CUDA's attention and depthwise convolution operators, which libraries such as context parallelism
// call by name, in terms of those that have routes.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/convolution.h>
#include <torch/library.h>

#include <tuple>

namespace tenon {
namespace {

using at::Tensor;

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

// The CPU's chooser looks only at shapes and strides. But a script may allow nothing except one of
// CUDA's fused backends, which take calls that the CPU's does not. Those get the math one.
int64_t ChooseAttention(const Tensor& query, const Tensor& key, const Tensor& value,
                        const std::optional<Tensor>& mask, double dropout_p, bool causal,
                        std::optional<double> scale, bool grouped) {
  const auto choose = [&] {
    return at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout_p, causal, scale,
                                             grouped);
  };
  const at::Context& context = at::globalContext();
  const bool any_fused = context.userEnabledFlashSDP() || context.userEnabledMemEfficientSDP() ||
                         context.userEnabledCuDNNSDP();
  if (context.userEnabledMathSDP() || !any_fused) return choose();
  IgnoreWarnings handler;
  const c10::WarningUtils::WarningHandlerGuard quiet(&handler);
  try {
    return choose();
  } catch (const c10::Error&) {
    return static_cast<int64_t>(at::SDPBackend::math);
  }
}

// The CPU's kernel trusts the chooser for these.
void CheckShapes(const Tensor& query, const Tensor& key, const Tensor& value) {
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && query.numel() > 0 && key.numel() > 0 &&
                  key.sizes() == value.sizes() && query.size(0) == key.size(0) &&
                  query.size(1) % key.size(1) == 0 && query.size(3) == key.size(3),
              "Fused attention needs a non-empty query [B, H, L, E], and a key and a value ",
              "[B, G, S, E] where G divides H, but got ", query.sizes(), ", ", key.sizes(), " and ",
              value.sizes(), ".");
}

// The fused kernels step through the last dimension without looking at its stride.
Tensor Rows(const Tensor& x) { return x.stride(-1) == 1 ? x : x.contiguous(); }

std::optional<Tensor> Mask(const std::optional<Tensor>& bias) {
  return bias.has_value() && bias->defined() ? std::optional(Rows(*bias)) : std::nullopt;
}

std::tuple<Tensor, Tensor> Attend(const Tensor& query, const Tensor& key, const Tensor& value,
                                  const std::optional<Tensor>& bias, double dropout_p, bool causal,
                                  std::optional<double> scale) {
  TORCH_CHECK_NOT_IMPLEMENTED(dropout_p == 0,
                              "Fused attention has no dropout on the tenon device. ",
                              "Use torch.nn.functional.scaled_dot_product_attention.");
  CheckShapes(query, key, value);
  return at::_scaled_dot_product_flash_attention_for_cpu(Rows(query), Rows(key), Rows(value), 0,
                                                         causal, Mask(bias), scale);
}

std::tuple<Tensor, Tensor, Tensor> AttendBackward(const Tensor& grad_out, const Tensor& query,
                                                  const Tensor& key, const Tensor& value,
                                                  const std::optional<Tensor>& bias,
                                                  const Tensor& out, const Tensor& logsumexp,
                                                  bool causal, std::optional<double> scale) {
  CheckShapes(query, key, value);
  return at::_scaled_dot_product_flash_attention_for_cpu_backward(
      Rows(grad_out), Rows(query), Rows(key), Rows(value), Rows(out), logsumexp, 0, causal,
      Mask(bias), scale);
}

// Stands for the random state, of which there is none without dropout.
Tensor NoState(const Tensor& like) { return like.new_zeros({}, at::kLong); }

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor> Flash(
    const Tensor& query, const Tensor& key, const Tensor& value, double dropout_p, bool causal,
    bool /*return_debug_mask*/, std::optional<double> scale) {
  // CUDA's kernel aligns such a mask to the last key, and the CPU's to the first.
  TORCH_CHECK_NOT_IMPLEMENTED(!causal || query.size(-2) == key.size(-2),
                              "Causal flash attention needs as many queries as keys on the tenon ",
                              "device, but got ", query.size(-2), " and ", key.size(-2), ".");
  auto [out, logsumexp] = Attend(query, key, value, std::nullopt, dropout_p, causal, scale);
  return {out,
          logsumexp,
          Tensor(),
          Tensor(),
          query.size(-2),
          key.size(-2),
          NoState(query),
          NoState(query),
          query.new_empty({0})};
}

std::tuple<Tensor, Tensor, Tensor> FlashBackward(
    const Tensor& grad_out, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& out, const Tensor& logsumexp, const Tensor& /*cum_seq_q*/,
    const Tensor& /*cum_seq_k*/, int64_t /*max_q*/, int64_t /*max_k*/, double /*dropout_p*/,
    bool causal, const Tensor& /*seed*/, const Tensor& /*offset*/, std::optional<double> scale) {
  return AttendBackward(grad_out, query, key, value, std::nullopt, out, logsumexp, causal, scale);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> Efficient(const Tensor& query, const Tensor& key,
                                                     const Tensor& value,
                                                     const std::optional<Tensor>& bias,
                                                     bool /*compute_logsumexp*/, double dropout_p,
                                                     bool causal, std::optional<double> scale) {
  return std::tuple_cat(Attend(query, key, value, bias, dropout_p, causal, scale),
                        std::tuple(NoState(query), NoState(query)));
}

std::tuple<Tensor, Tensor, Tensor, Tensor> EfficientBackward(
    const Tensor& grad_out, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& bias, const Tensor& out, const Tensor& logsumexp, const Tensor& /*seed*/,
    const Tensor& /*offset*/, double /*dropout_p*/, std::array<bool, 4> wanted, bool causal,
    std::optional<double> scale) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !wanted[3], "Fused attention gives no gradient for its bias on the ",
      "tenon device. Use torch.nn.functional.scaled_dot_product_attention.");
  return std::tuple_cat(
      AttendBackward(grad_out, query, key, value, bias, out, logsumexp, causal, scale),
      std::tuple(Tensor()));
}

Tensor Depthwise(const Tensor& input, const Tensor& weight, at::IntArrayRef kernel_size,
                 const std::optional<Tensor>& bias, at::IntArrayRef stride, at::IntArrayRef padding,
                 at::IntArrayRef dilation) {
  return at::convolution(input, weight, bias, stride, padding, dilation, /*transposed=*/false,
                         at::DimVector(kernel_size.size(), 0), /*groups=*/input.size(1));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_fused_sdp_choice", ChooseAttention);
  m.impl("_scaled_dot_product_flash_attention", Flash);
  m.impl("_scaled_dot_product_flash_attention_backward", FlashBackward);
  m.impl("_scaled_dot_product_efficient_attention", Efficient);
  m.impl("_scaled_dot_product_efficient_attention_backward", EfficientBackward);
  m.impl("_conv_depthwise2d", Depthwise);
  m.impl("conv_depthwise3d", Depthwise);
}

}  // namespace
}  // namespace tenon

namespace at::native {

// Without a chooser attention takes the math path.
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &tenon::ChooseAttention)

}  // namespace at::native
