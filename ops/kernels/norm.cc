// Norms, attention and convolution. Results are laid out as the CPU's kernels lay them out.
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <tuple>

#include "ops/kernels/common.h"

namespace tenon {
namespace {

using Two = std::tuple<Tensor, Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

bool IsAbsentOr(const Tensor& tensor, at::IntArrayRef shape, ScalarType dtype) {
  return !tensor.defined() || (tensor.sizes() == shape && tensor.dtype() == dtype);
}

Tensor NewIf(bool wanted, const Tensor& like,
             at::MemoryFormat format = at::MemoryFormat::Contiguous) {
  return wanted ? at::empty_like(like, format) : Tensor();
}

// ---- Norms

// An input as the kernel's matrix, whose columns are its normalised dimensions.
struct Rows {
  static std::optional<Rows> Of(const Tensor& input, const Integers& normalised) {
    const int64_t outer = input.dim() - std::ssize(normalised);
    if (normalised.empty() || outer < 0 ||
        input.sizes().slice(outer) != at::IntArrayRef(normalised) || input.numel() == 0 ||
        !IsIn(input.scalar_type(), kFloats)) {
      return {};
    }
    Rows rows{.columns = c10::multiply_integers(normalised), .stats_shape = input.sizes().vec()};
    // The gradient of such a row is nothing but rounding error, magnified by rstd.
    if (rows.columns == 1) return {};
    std::fill(rows.stats_shape.begin() + outer, rows.stats_shape.end(), 1);
    return rows;
  }

  // Views of new tensors, and perhaps copies of the caller's.
  Tensor Matrix(const Tensor& tensor) const {
    return tensor.defined() ? tensor.reshape({-1, columns}) : tensor;
  }
  static Tensor Vector(const Tensor& tensor) {
    return tensor.defined() ? tensor.reshape(-1) : tensor;
  }

  int64_t columns;
  Integers stats_shape;
};

// Returns the result, the mean (if `centred`) and rstd.
std::optional<Three> Normalise(const Rows& rows, const Tensor& input, const Tensor& weight,
                               const Tensor& bias, double epsilon, bool centred) {
  const Tensor out = NewIf(true, input);
  const Tensor rstd = NewTensor(input, rows.stats_shape, at::toOpMathType(input.scalar_type()));
  const Tensor mean = NewIf(centred, rstd);
  const Tensor in = rows.Matrix(input), scale = Rows::Vector(weight), shift = Rows::Vector(bias);
  KernelCall call(input.device());
  if (!call.Run(&TenonKernels::norm, {.out = call.Out(rows.Matrix(out)),
                                      .in = call.In(in),
                                      .weight = call.In(scale),
                                      .bias = call.In(shift),
                                      .mean = call.Out(Rows::Vector(mean)),
                                      .rstd = call.Out(Rows::Vector(rstd)),
                                      .epsilon = epsilon})) {
    return {};
  }
  return Three(out, mean, rstd);
}

std::optional<Three> NormaliseBackward(const Rows& rows, const Tensor& grad, const Tensor& input,
                                       const Tensor& mean, const Tensor& rstd, const Tensor& weight,
                                       const Tensor& bias, std::array<bool, 3> wanted) {
  if (!IsAbsentOr(grad, input.sizes(), input.scalar_type()) ||
      rstd.numel() * rows.columns != input.numel() || !rstd.is_floating_point() ||
      !IsAbsentOr(mean, rstd.sizes(), rstd.scalar_type()) || (wanted[1] && !weight.defined()) ||
      (wanted[2] && !bias.defined())) {
    return {};
  }
  const Three grads(NewIf(wanted[0], input), NewIf(wanted[1], weight), NewIf(wanted[2], bias));
  const Tensor in = rows.Matrix(input), grad_out = rows.Matrix(grad), scale = Rows::Vector(weight);
  const Tensor means = Rows::Vector(mean), rstds = Rows::Vector(rstd);
  KernelCall call(input.device());
  const bool ran = call.Run(&TenonKernels::norm_backward,
                            {.in = call.In(in),
                             .weight = call.In(scale),
                             .mean = call.In(means),
                             .rstd = call.In(rstds),
                             .grad_out = call.In(grad_out),
                             .grad_in = call.Out(rows.Matrix(std::get<0>(grads))),
                             .grad_weight = call.Out(Rows::Vector(std::get<1>(grads))),
                             .grad_bias = call.Out(Rows::Vector(std::get<2>(grads)))});
  return ran ? std::optional(grads) : std::nullopt;
}

// A layer norm's parameters have the input's dtype, or float32 for a 16-bit one.
bool ParametersFit(const Tensor& input, const Integers& shape, const Tensor& weight,
                   const Tensor& bias) {
  const auto have = [&](ScalarType dtype) {
    return IsAbsentOr(weight, shape, dtype) && IsAbsentOr(bias, shape, dtype);
  };
  return have(input.scalar_type()) || have(at::toOpMathType(input.scalar_type()));
}

std::optional<Three> LayerNorm(const Tensor& input, const Integers& shape, const Tensor& weight,
                               const Tensor& bias, double epsilon) {
  const auto rows = Rows::Of(input, shape);
  if (!rows || !ParametersFit(input, shape, weight, bias)) return {};
  return Normalise(*rows, input, weight, bias, epsilon, /*centred=*/true);
}

std::optional<Three> LayerNormBackward(const Tensor& grad, const Tensor& input,
                                       const Integers& shape, const Tensor& mean,
                                       const Tensor& rstd, const Tensor& weight, const Tensor& bias,
                                       std::array<bool, 3> wanted) {
  const auto rows = Rows::Of(input, shape);
  if (!rows || !ParametersFit(input, shape, weight, bias)) return {};
  return NormaliseBackward(*rows, grad, input, mean, rstd, weight, bias, wanted);
}

std::optional<Two> RmsNorm(const Tensor& input, const Integers& shape, const Tensor& weight,
                           std::optional<double> epsilon) {
  const auto rows = Rows::Of(input, shape);
  if (!rows || !IsAbsentOr(weight, shape, input.scalar_type())) return {};
  const ScalarType wide = at::toOpMathType(input.scalar_type());
  const double smallest = wide == at::kFloat ? std::numeric_limits<float>::epsilon()
                                             : std::numeric_limits<double>::epsilon();
  const auto results =
      Normalise(*rows, input, weight, {}, epsilon.value_or(smallest), /*centred=*/false);
  if (!results) return {};
  return Two(std::get<0>(*results), std::get<2>(*results));
}

// Autograd calls this wherever RmsNorm is registered. The CPU has no kernel, so it never declines.
std::optional<Two> RmsNormBackward(const Tensor& grad, const Tensor& input, const Integers& shape,
                                   const Tensor& rstd, const Tensor& weight,
                                   std::array<bool, 2> wanted) {
  wanted[1] = wanted[1] && weight.defined();
  if (const auto rows = Rows::Of(input, shape);
      rows && IsAbsentOr(weight, shape, input.scalar_type())) {
    if (const auto grads =
            NormaliseBackward(*rows, grad, input, {}, rstd, weight, {}, {wanted[0], wanted[1]})) {
      return Two(std::get<0>(*grads), std::get<1>(*grads));
    }
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!input.is_complex(),
                              "_fused_rms_norm_backward takes no complex input");
  Integers dims;
  for (int64_t back = 1; back <= std::ssize(shape); ++back) dims.push_back(-back);
  const Tensor unit = input.mul(rstd), wide = grad.to(unit.scalar_type());
  const Tensor scaled = weight.defined() ? wide.mul(weight) : wide;
  const Tensor across = scaled.sub(unit.mul(scaled.mul(unit).mean(dims, /*keepdim=*/true)));
  return Two(
      wanted[0] ? across.mul(rstd).to(input.scalar_type()) : Tensor(),
      wanted[1] ? wide.mul(unit).sum_to_size(weight.sizes()).to(weight.scalar_type()) : Tensor());
}

const AdapterTable kNorm(TENON_KERNEL(norm),
                         {
                             {"native_layer_norm", Typed(LayerNorm)},
                             {"_fused_rms_norm", Typed(RmsNorm)},
                             {"_fused_rms_norm_backward", Typed(RmsNormBackward)},
                         });
const AdapterTable kNormBackward(TENON_KERNEL(norm_backward),
                                 {{"native_layer_norm_backward", Typed(LayerNormBackward)}});

// ---- Attention

// The arguments that both directions share, or nothing for a call that the kernels do not take.
std::optional<TenonAttention> DescribeAttention(KernelCall& call, const Tensor& query,
                                                const Tensor& key, const Tensor& value,
                                                double dropout, bool causal, const Tensor& mask,
                                                std::optional<double> scale) {
  const ScalarType dtype = query.scalar_type();
  if (query.dim() != 4 || key.dim() != 4 || query.numel() == 0 || key.numel() == 0 ||
      dropout != 0 || !IsIn(dtype, kFloats) || key.dtype() != dtype ||
      !IsAbsentOr(value, key.sizes(), dtype) || query.size(0) != key.size(0) ||
      query.size(1) % key.size(1) != 0 || query.size(3) != key.size(3)) {
    return {};
  }
  const std::array scores{query.size(0), query.size(1), query.size(2), key.size(2)};
  if (mask.defined() &&
      ((mask.dtype() != dtype && mask.dtype() != at::kFloat) ||
       (mask.dim() != 2 && mask.dim() != 4) || !at::is_expandable_to(mask.sizes(), scores))) {
    return {};
  }
  return TenonAttention{.query = call.In(query),
                        .key = call.In(key),
                        .value = call.In(value),
                        .mask = mask.defined() ? call.In(mask.expand(scores)) : nullptr,
                        .scale = scale.value_or(1 / std::sqrt(query.size(3))),
                        .causal = causal};
}

// [B, H, L, ...], stored as [B, L, H, ...].
Tensor NewByPosition(const Tensor& like, at::IntArrayRef shape, ScalarType dtype) {
  Integers stored = shape.vec();
  std::swap(stored[1], stored[2]);
  return NewTensor(like, stored, dtype).transpose(1, 2);
}

std::optional<Two> Attention(const Tensor& query, const Tensor& key, const Tensor& value,
                             double dropout, bool causal, const Tensor& mask,
                             std::optional<double> scale) {
  KernelCall call(c10::Device(kTenon, CurrentDevice()));
  auto arguments = DescribeAttention(call, query, key, value, dropout, causal, mask, scale);
  if (!arguments) return {};
  const Tensor out = at::empty_like(query);
  const Tensor logsumexp =
      NewByPosition(query, query.sizes().slice(0, 3), at::toOpMathType(query.scalar_type()));
  arguments->out = call.Out(out);
  arguments->logsumexp = call.Out(logsumexp);
  if (!call.Run(&TenonKernels::attention, *arguments)) return {};
  return Two(out, logsumexp);
}

std::optional<Three> AttentionBackward(const Tensor& grad, const Tensor& query, const Tensor& key,
                                       const Tensor& value, const Tensor& out,
                                       const Tensor& logsumexp, double dropout, bool causal,
                                       const Tensor& mask, std::optional<double> scale) {
  KernelCall call(c10::Device(kTenon, CurrentDevice()));
  auto arguments = DescribeAttention(call, query, key, value, dropout, causal, mask, scale);
  const ScalarType dtype = query.scalar_type();
  if (!arguments || !grad.defined() || !IsAbsentOr(grad, query.sizes(), dtype) ||
      !IsAbsentOr(out, query.sizes(), dtype) ||
      !IsAbsentOr(logsumexp, query.sizes().slice(0, 3), at::toOpMathType(dtype))) {
    return {};
  }
  const auto gradient = [&](const Tensor& of) { return NewByPosition(of, of.sizes(), dtype); };
  const Three grads(gradient(query), gradient(key), gradient(value));
  arguments->out = call.In(out);
  arguments->logsumexp = call.In(logsumexp);
  arguments->grad_out = call.In(grad);
  arguments->grad_query = call.Out(std::get<0>(grads));
  arguments->grad_key = call.Out(std::get<1>(grads));
  arguments->grad_value = call.Out(std::get<2>(grads));
  return call.Run(&TenonKernels::attention_backward, *arguments) ? std::optional(grads)
                                                                 : std::nullopt;
}

const AdapterTable kAttention(TENON_KERNEL(attention),
                              {{"_scaled_dot_product_flash_attention_for_cpu", Typed(Attention)}});
const AdapterTable kAttentionBackward(TENON_KERNEL(attention_backward),
                                      {{"_scaled_dot_product_flash_attention_for_cpu_backward",
                                        Typed(AttentionBackward)}});

// ---- Convolution

struct Window {
  // Fills in the rest, or returns false for a call that the kernels do not take.
  bool Resolve(const Tensor& input, const Tensor& weight, bool transposed,
               const Integers& output_padding) {
    const int64_t dims = input.dim() - 2;
    if (transposed || dims < 1 || dims > 3 || weight.dim() != input.dim() || input.numel() == 0 ||
        weight.numel() == 0 || !IsIn(input.scalar_type(), kFloats) ||
        weight.dtype() != input.dtype() || groups < 1 || groups > input.size(1) ||
        weight.size(0) % groups != 0 || weight.size(1) * groups != input.size(1) ||
        std::ranges::any_of(output_padding, [](int64_t extra) { return extra != 0; })) {
      return false;
    }
    for (Integers* list : {&stride, &padding, &dilation}) {
      if (list->size() == 1) list->resize(dims, int64_t{list->front()});
      const auto strange = [&](int64_t n) {
        return n < (list == &padding ? 0 : 1) || n > INT32_MAX;
      };
      if (std::ssize(*list) != dims || std::ranges::any_of(*list, strange)) return false;
    }
    shape = {input.size(0), weight.size(0)};
    for (int64_t d = 0; d < dims; ++d) {
      const int64_t room =
          input.size(d + 2) + 2 * padding[d] - dilation[d] * (weight.size(d + 2) - 1);
      if (room < 1) return false;
      shape.push_back((room - 1) / stride[d] + 1);
    }
    format = std::max(input.suggest_memory_format(), weight.suggest_memory_format());
    // For this layout, the result's depends on which of the CPU's kernels runs.
    return format != at::MemoryFormat::ChannelsLast3d;
  }

  TenonConvolution Describe(KernelCall& call, const Tensor& input, const Tensor& weight) const {
    return {.in = call.In(input),
            .weight = call.In(weight),
            .stride = stride.data(),
            .padding = padding.data(),
            .dilation = dilation.data(),
            .groups = groups};
  }

  Integers stride, padding, dilation;
  int64_t groups;
  Integers shape;  // The result's.
  at::MemoryFormat format;
};

std::optional<Tensor> Convolution(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                  const Integers& stride, const Integers& padding,
                                  const Integers& dilation, bool transposed,
                                  const Integers& output_padding, int64_t groups) {
  Window window{stride, padding, dilation, groups};
  if (!window.Resolve(input, weight, transposed, output_padding) ||
      !IsAbsentOr(bias, weight.size(0), input.scalar_type())) {
    return {};
  }
  const Tensor out = input.new_empty({0}).resize_(window.shape, window.format);
  KernelCall call(input.device());
  TenonConvolution arguments = window.Describe(call, input, weight);
  arguments.out = call.Out(out);
  arguments.bias = call.In(bias);
  return call.Run(&TenonKernels::convolution, arguments) ? std::optional(out) : std::nullopt;
}

std::optional<Three> ConvolutionBackward(const Tensor& grad, const Tensor& input,
                                         const Tensor& weight,
                                         const std::optional<Integers>& /*bias_sizes*/,
                                         const Integers& stride, const Integers& padding,
                                         const Integers& dilation, bool transposed,
                                         const Integers& output_padding, int64_t groups,
                                         std::array<bool, 3> wanted) {
  Window window{stride, padding, dilation, groups};
  if (!window.Resolve(input, weight, transposed, output_padding) || !grad.defined() ||
      !IsAbsentOr(grad, window.shape, input.scalar_type())) {
    return {};
  }
  const Three grads(NewIf(wanted[0], input, window.format), NewIf(wanted[1], weight, window.format),
                    wanted[2] ? weight.new_empty({weight.size(0)}) : Tensor());
  KernelCall call(input.device());
  TenonConvolution arguments = window.Describe(call, input, weight);
  arguments.out = call.In(grad);
  arguments.grad_in = call.Out(std::get<0>(grads));
  arguments.grad_weight = call.Out(std::get<1>(grads));
  arguments.grad_bias = call.Out(std::get<2>(grads));
  return call.Run(&TenonKernels::convolution_backward, arguments) ? std::optional(grads)
                                                                  : std::nullopt;
}

const AdapterTable kConvolution(TENON_KERNEL(convolution), {{"convolution", Typed(Convolution)}});
const AdapterTable kConvolutionBackward(TENON_KERNEL(convolution_backward),
                                        {{"convolution_backward", Typed(ConvolutionBackward)}});

}  // namespace
}  // namespace tenon
