// Layer norm, RMS norm and their gradients. Results are laid out as the CPU's kernels lay them out.
#include <ATen/OpMathType.h>

#include <algorithm>
#include <array>
#include <limits>
#include <tuple>

#include "ops/kernels/common.h"

namespace tenon {
namespace {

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

}  // namespace
}  // namespace tenon
