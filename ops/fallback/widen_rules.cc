#include "ops/fallback/widen_rules.h"

#include <ATen/core/Tensor.h>
#include <ATen/native/ConvUtils.h>

#include <algorithm>
#include <array>

namespace tenon {
namespace {

// Each name stands for all its overloads, in place or not.
// clang-format off

// A float32 copy would change what these mean. Views are recognised by their schemas.
constexpr std::string_view kNeedTheirDtype[] = {
    // They look at a tensor's memory or layout.
    "_efficientzerotensor", "_fused_sdp_choice", "_nested_tensor_from_mask",
    "_nested_tensor_from_mask_left_aligned", "empty", "empty_strided", "from_file", "hash_tensor",
    "is_set_to", "resize", "set", "to_mkldnn",
    // They use the dtype's own limits.
    "nan_to_num", "nextafter",
    // Their results are wider anyway.
    "bincount", "dequantize",
    // A stored generator state must go on giving the same draws.
    "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal",
    "random", "randperm", "uniform",
    // They take whole models. They compute in float32, or cpu_defects.cc sees to it.
    "_amp_foreach_non_finite_check_and_unscale", "_fused_adagrad", "_fused_adam", "_fused_adamw",
    "_fused_sgd",
    // Their weights are packed for the dtype.
    "_dyn_quant_matmul_4bit", "_dyn_quant_pack_4bit_weight", "_scaled_mm", "_scaled_mm_v2",
    "_weight_int4pack_mm_for_cpu", "_weight_int8pack_mm",
    // CUDA refuses 16 bits too, since the answers would mean little.
    "_linalg_det", "_linalg_eigh", "_linalg_eigvals", "_linalg_slogdet", "_linalg_solve_ex",
    "_linalg_svd", "linalg_cholesky_ex", "linalg_eig", "linalg_eigvals",
    "linalg_householder_product", "linalg_inv_ex", "linalg_ldl_factor_ex", "linalg_ldl_solve",
    "linalg_lstsq", "linalg_lu", "linalg_lu_factor_ex", "linalg_lu_solve", "linalg_qr",
    "linalg_solve_triangular",
};

// These only move or compare elements, unless they are asked to accumulate or reduce.
constexpr std::string_view kExact[] = {
    "_aminmax", "_assert_async", "_cummax_helper", "_cummin_helper", "_index_put_impl", "_stack",
    "_to_sparse", "_unique", "_unique2", "abs", "all", "amax", "amin", "aminmax", "any", "argmax",
    "argmin", "bucketize", "cat", "ceil", "channel_shuffle", "clamp", "clamp_max", "clamp_min",
    "clone", "copysign", "count_nonzero", "eq", "equal", "eye", "fill", "flip", "floor", "fmax",
    "fmin", "gather", "ge", "gt", "hardshrink", "hardshrink_backward", "hardtanh",
    "hardtanh_backward", "heaviside", "im2col", "index", "index_copy", "index_fill", "index_select",
    "isin", "isnan", "isneginf", "isposinf", "kthvalue", "le", "logical_and", "logical_not",
    "logical_or", "logical_xor", "lt", "masked_fill", "masked_scatter", "masked_select", "max",
    "max_pool2d_with_indices", "maximum", "median", "min", "minimum", "mode", "nanmedian",
    "narrow_copy", "ne", "neg", "nonzero", "nonzero_static", "pixel_shuffle", "pixel_unshuffle",
    "put", "reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "relu", "replication_pad1d",
    "replication_pad2d", "replication_pad3d", "roll", "scatter", "searchsorted", "sgn", "sign",
    "signbit", "sort", "take", "threshold", "threshold_backward", "topk", "tril", "triu", "trunc",
    "unique_consecutive", "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "where",
    "zero",
};

// Common elementwise operators whose kernels compute in float32. tests/ops/test_widening.py reads
// this list, and checks each against float64.
constexpr std::string_view kRoundOnce[] = {
    "add", "addcdiv", "addcmul", "cos", "div", "elu", "exp", "gelu", "gelu_backward", "hardsigmoid",
    "hardswish", "hardswish_backward", "leaky_relu", "leaky_relu_backward", "lerp", "log", "mish",
    "mul", "native_dropout_backward", "reciprocal", "rsub", "sigmoid", "silu", "silu_backward",
    "sin", "softplus", "sqrt", "sub", "tanh", "tanh_backward",
};
// clang-format on

struct MixedOperator {
  std::string_view family;
  std::array<std::string_view, 4> result_dtypes;
};

// CUDA rounds a group norm's statistics and a loss's total weight to 16 bits. That spoils the
// gradients of inputs with a large mean, and zeroes those of more than 65,504 float16 rows.
constexpr MixedOperator kMixed[] = {
    {"_batch_norm_with_update", {"input"}},
    {"_native_batch_norm_legit", {"input"}},
    {"_scaled_dot_product_flash_attention_for_cpu", {"query"}},
    {"_scaled_dot_product_flash_attention_for_cpu_backward", {"query", "key", "value"}},
    {"_weight_norm_interface", {"v"}},
    {"_weight_norm_interface_backward", {"saved_v", "saved_g"}},
    {"batch_norm_backward", {"input", "weight", "weight"}},
    {"batch_norm_update_stats", {}},
    {"native_batch_norm", {"input"}},
    {"native_batch_norm_backward", {"input", "weight", "weight"}},
    {"native_group_norm", {"input"}},
    {"native_group_norm_backward", {"input", "weight", "weight"}},
    {"native_layer_norm", {"input"}},
    {"native_layer_norm_backward", {"input", "weight", "bias"}},
    {"nll_loss2d_backward", {"self"}},
    {"nll_loss2d_forward", {"self"}},
    {"nll_loss_backward", {"self"}},
    {"nll_loss_forward", {"self"}},
};

bool Lists(std::span<const std::string_view> list, std::string_view family) {
  return std::ranges::find(list, family) != list.end();
}

// oneDNN's kernels add in float32, and with bfloat16 instructions they are twice as fast as its
// float32 ones. ATen's own, which it chooses for some shapes, add in 16 bits.
bool HasBfloat16Convolution(const Signature& signature, std::span<const c10::IValue> arguments) {
#ifdef __x86_64__
  const bool has_instructions = __builtin_cpu_supports("avx512bf16") != 0;
#else
  const bool has_instructions = false;
#endif
  const auto given = [&](std::string_view name) { return arguments[signature.PositionOf(name)]; };
  const at::Tensor input = given("input").toTensor();
  if (!has_instructions || input.dtype() != at::kBFloat16) return false;
  const auto list = [&](std::string_view name) { return given(name).toSymIntVector(); };
  const at::native::ConvBackend backend = at::native::select_conv_backend(
      input, given("weight").toTensor(), {}, list("stride"), list("padding"), list("dilation"),
      given("transposed").toBool(), list("output_padding"), given("groups").toInt(), {});
  return backend == at::native::ConvBackend::Mkldnn ||
         backend == at::native::ConvBackend::MkldnnTranspose;
}

// The kernels round a single number to the other operands' dtype first, where CUDA's do not. Only
// a divisor is spared, and a factor, which cpu_defects.cc puts second.
bool RoundsANumber(const Signature& signature, std::span<const c10::IValue> arguments) {
  if (signature.family == "mul") return false;
  const auto narrow = std::ranges::find_if(arguments, [](const c10::IValue& value) {
    return value.isTensor() && at::isReducedFloatingType(value.toTensor().scalar_type());
  });
  if (narrow == arguments.end()) return false;
  const bool is_half = narrow->toTensor().dtype() == at::kHalf;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor() || signature.parameters[i].written) continue;
    const at::Tensor& each = arguments[i].toTensor();
    if (each.numel() != 1 || !each.is_cpu() || each.is_complex()) continue;
    if (signature.family == "div" && i == 1) continue;
    const auto number = static_cast<float>(each.item().toDouble());
    if (number != (is_half ? float{at::Half(number)} : float{at::BFloat16(number)})) return true;
  }
  return false;
}

}  // namespace

WidenRule::WidenRule(const Signature& signature)
    : accumulate_(signature.PositionOf("accumulate")), alpha_(signature.PositionOf("alpha")) {
  const std::string& family = signature.family;
  if (signature.is_view || Lists(kNeedTheirDtype, family)) {
    kind_ = Kind::kNeedsItsDtype;
  } else if (Lists(kExact, family) && signature.PositionOf("reduce") < 0) {
    kind_ = Kind::kExact;
  } else if (Lists(kRoundOnce, family) && signature.PositionOf("rounding_mode") < 0) {
    kind_ = Kind::kRoundsOnce;
  } else if (family == "convolution" || family == "convolution_backward") {
    kind_ = Kind::kConvolution;
  } else if (family == "native_batch_norm" || family == "native_batch_norm_backward") {
    kind_ = Kind::kBatchNorm;
  }
  const auto* mixed = std::ranges::find(kMixed, family, &MixedOperator::family);
  if (mixed != std::end(kMixed)) result_dtypes_ = mixed->result_dtypes;
}

// Given float32 parameters, and images that are dense in one layout, the kernels add in float32.
bool WidenRule::KeepsImages(const Signature& signature,
                            std::span<const c10::IValue> arguments) const {
  if (kind_ != Kind::kBatchNorm || signature.parameters.back().is_out) return false;
  const c10::IValue& weight = arguments[signature.PositionOf("weight")];
  const at::Tensor &first = arguments[0].toTensor(),
                   &input = arguments[signature.PositionOf("input")].toTensor();
  const at::MemoryFormat format = input.suggest_memory_format();
  return weight.isTensor() && weight.toTensor().defined() && input.is_contiguous(format) &&
         first.is_contiguous(format) && first.suggest_memory_format() == format;
}

bool WidenRule::Keeps16Bits(const Signature& signature,
                            std::span<const c10::IValue> arguments) const {
  if (kind_ == Kind::kUnknown || kind_ == Kind::kBatchNorm) return false;
  if (kind_ == Kind::kNeedsItsDtype) return true;
  if (kind_ == Kind::kConvolution) return HasBfloat16Convolution(signature, arguments);
  // Few kernels take complex halves at all, and a sparse tensor may hold duplicates to be added.
  const auto is_unusual = [](const c10::IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return false;
    return value.toTensor().dtype() == at::kComplexHalf || value.toTensor().is_sparse();
  };
  if (std::ranges::any_of(arguments, is_unusual)) return false;
  if (kind_ == Kind::kExact) return accumulate_ < 0 || !arguments[accumulate_].toBool();
  // With a factor, the kernels of add and sub round twice.
  if (alpha_ >= 0 && !arguments[alpha_].toScalar().equal(1)) return false;
  return !RoundsANumber(signature, arguments);
}

}  // namespace tenon
