#include "ops/float8/product.h"

#include <ATen/BlasBackend.h>
#include <ATen/native/Resize.h>

#include <algorithm>
#include <vector>

namespace tenon {
namespace {

using at::Tensor;
using at::blas::ScalingType;

constexpr int64_t kBlock = 128;

int64_t Blocks(int64_t size) { return (size + kBlock - 1) / kBlock; }

bool IsOcp(at::ScalarType dtype) {
  return dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e5m2;
}

bool IsWider(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16;
}

Tensor OrUndefined(const c10::IValue& value) {
  return value.isNone() ? Tensor() : value.toTensor();
}

// The shape of the scales says what they cover. They lie as their factor does.
std::optional<ScaledFactor> ByShape(const Tensor& matrix, const Tensor& scales) {
  const int64_t rows = matrix.size(0), depth = matrix.size(1);
  if (scales.numel() == 1) return ScaledFactor{matrix, scales.reshape({1, 1}), rows, depth};
  const auto has = [&](int64_t down, int64_t across) {
    return scales.sizes().equals({down, across});
  };
  if (has(rows, 1)) return ScaledFactor{matrix, scales, 1, depth};
  const int64_t block_depth = std::min(kBlock, depth);
  if (has(rows, Blocks(depth))) return ScaledFactor{matrix, scales, 1, block_depth};
  if (!has(Blocks(rows), Blocks(depth))) return {};
  return ScaledFactor{matrix, scales, std::min(kBlock, rows), block_depth};
}

// In _scaled_mm_v2 a recipe says it, and block scales lie as cuBLASLt wants them.
ScaledFactor ByRecipe(const char* name, const Tensor& matrix, Tensor scales, ScalingType recipe) {
  const int64_t rows = matrix.size(0), blocks = Blocks(matrix.size(1));
  const auto require = [&](bool holds, const auto&... wanted) {
    TORCH_CHECK_VALUE(holds, "_scaled_mm_v2: for its recipe, ", name, " must have ", wanted...,
                      ", but has the shape ", scales.sizes(), ".");
  };
  if (recipe == ScalingType::TensorWise) {
    require(scales.numel() == 1, "one element");
  } else if (recipe == ScalingType::RowWise) {
    require(scales.numel() == rows, rows, " elements");
    scales = scales.reshape({rows, 1});
  } else if (recipe == ScalingType::BlockWise1x128) {
    require(scales.sizes().equals({rows, blocks}), "the shape [", rows, ", ", blocks, "]");
  } else {
    const int64_t padded = (blocks + 3) / 4 * 4;
    require(scales.sizes().equals({padded, Blocks(rows)}), "the shape [", padded, ", ",
            Blocks(rows), "]");
    scales = scales.narrow(0, 0, blocks).t();
  }
  return *ByShape(matrix, scales);
}

// `first` is the place of a factor's scales, which its recipes and swizzles follow.
std::optional<ScalingType> RecipeOf(std::span<const c10::IValue> arguments, size_t first) {
  const std::vector<int64_t> recipes = arguments[first + 1].toIntVector();
  const std::vector<int64_t> swizzles = arguments[first + 2].toIntVector();
  if (arguments[first].toListRef().size() != 1 || recipes.size() != 1 ||
      std::ranges::count(swizzles, 0) != std::ssize(swizzles)) {
    return {};
  }
  for (const ScalingType known : {ScalingType::TensorWise, ScalingType::RowWise,
                                  ScalingType::BlockWise1x128, ScalingType::BlockWise128x128}) {
    if (recipes[0] == static_cast<int64_t>(known)) return known;
  }
  return {};
}

}  // namespace

std::optional<ScaledProduct> ScaledProduct::Of(std::span<const c10::IValue> arguments) {
  const bool v2 = !arguments[2].isTensor();
  const char* op = v2 ? "_scaled_mm_v2" : "_scaled_mm";
  const Tensor &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
  const size_t inputs = v2 ? 12 : 8;
  ScaledProduct product{.bias = OrUndefined(arguments[v2 ? 8 : 4]),
                        .result_scale = v2 ? Tensor() : OrUndefined(arguments[5]),
                        .out = arguments.size() > inputs ? arguments[inputs].toTensor() : Tensor(),
                        .fast_accumulation = arguments[inputs - 1].toBool()};
  auto& [left, right, bias, result_scale, out, dtype, fast] = product;
  dtype = arguments[v2 ? 9 : 6].toOptional<at::ScalarType>().value_or(
      (out.defined() ? out : a).scalar_type());

  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0), op, ": the shapes ",
              a.sizes(), " and ", b.sizes(), " are not those of matrices that can be multiplied.");
  for (const Tensor& factor : {a, b}) {
    TORCH_CHECK(factor.is_floating_point() && factor.itemsize() == 1, op,
                ": the factors must be float8, but one is ", factor.scalar_type(), ".");
  }
  TORCH_CHECK(!out.defined() || out.dtype() == dtype, op, ": out_dtype is ", dtype,
              ", but `out` is ", out.scalar_type(), ".");
  TORCH_CHECK(!bias.defined() || (bias.numel() == b.size(1) && bias.is_floating_point()), op,
              ": the bias must be ", b.size(1), " floats, one for each column, but is ",
              bias.scalar_type(), " of shape ", bias.sizes(), ".");
  TORCH_CHECK(
      !result_scale.defined() || (result_scale.numel() == 1 && result_scale.dtype() == at::kFloat),
      op, ": scale_result must be one float32.");
  if (!IsOcp(a.scalar_type()) || !IsOcp(b.scalar_type()) || !(IsOcp(dtype) || IsWider(dtype))) {
    return {};
  }

  const auto recipe_a = v2 ? RecipeOf(arguments, 2) : std::nullopt;
  const auto recipe_b = v2 ? RecipeOf(arguments, 5) : std::nullopt;
  if (v2 && !(recipe_a && recipe_b)) return {};
  const Tensor of_a = (v2 ? arguments[2].toListRef()[0] : arguments[2]).toTensor();
  const Tensor of_b = (v2 ? arguments[5].toListRef()[0] : arguments[3]).toTensor();
  if (c10::isFloat8Type(of_a.scalar_type())) return {};
  TORCH_CHECK(of_a.dtype() == at::kFloat && of_b.dtype() == at::kFloat, op,
              ": the scales must be float32, but are ", of_a.scalar_type(), " and ",
              of_b.scalar_type(), ".");
  if (v2) {
    const std::vector<int64_t> dims = arguments[10].toIntVector();
    TORCH_CHECK_VALUE(dims.empty() || (dims.size() == 2 && (dims[0] == 1 || dims[0] == -1) &&
                                       (dims[1] == 0 || dims[1] == -2)),
                      op, ": contraction_dim must be (1, 0). Transpose the factors instead.");
    left = ByRecipe("scale_a", a, of_a, *recipe_a);
    right = ByRecipe("scale_b", b.t(), of_b, *recipe_b);
  } else {
    const auto first = ByShape(a, of_a), second = ByShape(b.t(), of_b.dim() == 2 ? of_b.t() : of_b);
    const int64_t m = a.size(0), n = b.size(1), blocks = Blocks(a.size(1));
    TORCH_CHECK(first && second, op, ": Invalid scaling configuration. scale_a has the shape ",
                of_a.sizes(), " and scale_b ", of_b.sizes(), ". Give one element each; or [", m,
                ", 1] and [1, ", n, "] by row; or [", m, ", ", blocks, "] and [", blocks, ", ", n,
                "] by blocks of 1x128; or [", Blocks(m), ", ", blocks, "] and [", blocks, ", ",
                Blocks(n), "] by blocks of 128x128.");
    left = *first, right = *second;
  }

  // A tensor with no dimensions may have come from the CPU.
  for (Tensor* each : {&left.scales, &right.scales, &bias, &result_scale}) {
    if (each->defined() && each->device() != a.device()) *each = each->to(a.device());
  }
  if (bias.defined()) bias = (IsWider(bias.scalar_type()) ? bias : bias.to(at::kFloat)).reshape(-1);
  return product;
}

Tensor ScaledProduct::Compose() const {
  // One for each row, and for each element of it if they differ.
  const auto spread = [](const ScaledFactor& factor) {
    Tensor scales = factor.scales;
    for (const auto& [dim, block] : {std::pair(0, factor.block_rows), {1, factor.block_depth}}) {
      if (scales.size(dim) <= 1 || block <= 1) continue;
      scales = scales.repeat_interleave(block, dim).narrow(dim, 0, factor.matrix.size(dim));
    }
    return scales;
  };
  Tensor sums;
  if (a.matrix.numel() == 0 || b.matrix.numel() == 0) {
    sums = a.scales.new_zeros({a.matrix.size(0), b.matrix.size(0)});
  } else {
    const Tensor left = a.matrix.to(at::kFloat), right = b.matrix.to(at::kFloat);
    sums = a.scales.size(1) == 1 && b.scales.size(1) == 1
               ? left.mm(right.t()).mul_(spread(a)).mul_(spread(b).t())
               : left.mul_(spread(a)).mm(right.mul_(spread(b)).t());
  }
  return bias.defined() ? sums.add_(bias) : sums;
}

Tensor ScaledProduct::Deliver(const Tensor& sums) const {
  if (IsOcp(dtype)) {
    // The CPU's kernel divides by it instead.
    if (result_scale.defined()) sums.mul_(result_scale.reshape({}));
    // A GPU's product saturates in both formats, whatever a cast does.
    const double most = dtype == at::kFloat8_e4m3fn ? 448 : 57344;
    sums.clamp_(-most, most);
  }
  if (!out.defined()) return sums.to(dtype);
  at::native::resize_output(out, sums.sizes());
  return out.copy_(sums);
}

}  // namespace tenon
