#include "ops/fallback/cpu_defects.h"

#include <ATen/OpMathType.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/sum.h>

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>

#include "ops/float8/product.h"

namespace tenon {
namespace {

using at::Tensor;

void AsItIs(const Signature& /*signature*/, Stack& /*stack*/, c10::function_ref<void()> run) {
  run();
}

// For a kernel that ignores the strides of its last argument, which is also its result.
void WithContiguousOut(const Signature& /*signature*/, Stack& stack,
                       c10::function_ref<void()> run) {
  const Tensor out = stack.back().toTensor();
  if (out.is_contiguous()) {
    run();
    return;
  }
  const Tensor dense = out.new_empty(out.sizes());
  stack.back() = dense;
  run();
  stack.back() = out.resize_(dense.sizes()).copy_(dense);
}

// ---- Fused optimizers walk each tensor's bytes in order, whatever its strides or size. SGD's
// vector loop also leaves 16-bit parameters unchanged.

bool HasParametersShape(const Parameter& list) { return list.name != "state_steps"; }

bool IsLaidOutLike(const Tensor& tensor, const Tensor& param) {
  for (int64_t d = 0; d < param.dim(); ++d) {
    if (param.size(d) > 1 && tensor.stride(d) != param.stride(d)) return false;
  }
  return tensor.dtype() == param.dtype() && tensor.is_non_overlapping_and_dense();
}

// Throws for lists that no kernel could take.
bool KernelCanStep(const Signature& signature, std::span<const c10::IValue> given) {
  const c10::ArrayRef<c10::IValue> params = given[0].toListRef();
  const bool sgd = signature.name.starts_with("aten::_fused_sgd_");
  bool can = true;
  for (size_t k = 0; given[k].isList(); ++k) {
    const c10::ArrayRef<c10::IValue> list = given[k].toListRef();
    const Parameter& parameter = signature.parameters[k];
    TORCH_CHECK(list.empty() || list.size() == params.size(), signature.name, ": '", parameter.name,
                "' has ", list.size(), " tensors for ", params.size(), " parameters.");
    for (size_t i = 0; i < list.size() && HasParametersShape(parameter); ++i) {
      const Tensor &tensor = list[i].toTensor(), &param = params[i].toTensor();
      TORCH_CHECK(tensor.sizes() == param.sizes(), signature.name, ": ", parameter.name, "[", i,
                  "] has shape ", tensor.sizes(), ", but its parameter has ", param.sizes(), ".");
      can &=
          IsLaidOutLike(tensor, param) && !(sgd && at::isReducedFloatingType(param.scalar_type()));
    }
  }
  return can;
}

void FusedStep(const Signature& signature, Stack& stack, c10::function_ref<void()> run) {
  const std::span<c10::IValue> on_stack = signature.ArgumentsOn(stack);
  if (KernelCanStep(signature, on_stack)) {
    run();
    return;
  }
  const Stack given(on_stack.begin(), on_stack.end());
  stack.resize(stack.size() - given.size());
  // One parameter at a time, so that the copies stay small.
  for (size_t i = 0; i < given[0].toListRef().size(); ++i) {
    const at::ScalarType wide = at::toOpMathType(given[0].toListRef()[i].toTensor().scalar_type());
    std::vector<std::pair<Tensor, Tensor>> copies;
    for (size_t k = 0; k < given.size(); ++k) {
      stack.push_back(given[k]);
      if (!given[k].isList() || given[k].toListRef().empty()) continue;
      Tensor tensor = given[k].toListRef()[i].toTensor();
      if (HasParametersShape(signature.parameters[k])) {
        tensor = copies.emplace_back(tensor, tensor.to(wide).contiguous()).second;
      }
      stack.back() = std::vector{tensor};
    }
    run();
    for (const auto& [original, copy] : copies) original.copy_(copy);
  }
}

// ---- A norm adds its terms one after another, so 256Mi of them in float32 lose 4%. But it is also
// the norm of its blocks' norms.

constexpr int64_t kBlock = 1 << 12;

// Replaces each block along `dim` with its norm.
Tensor NormsOfBlocks(const Tensor& x, double p, int64_t dim) {
  const int64_t size = x.size(dim), whole = size / kBlock * kBlock;
  std::vector<Tensor> norms;
  if (whole > 0) {
    const Tensor blocks = x.narrow(dim, 0, whole).unflatten(dim, {-1, kBlock});
    norms.push_back(at::linalg_vector_norm(blocks, p, dim + 1));
  }
  if (whole < size) {
    norms.push_back(at::linalg_vector_norm(x.slice(dim, whole), p, dim, /*keepdim=*/true));
  }
  return at::cat(norms, dim);
}

void BlockwiseNorm(const Signature& signature, Stack& stack, c10::function_ref<void()> run) {
  const std::span<c10::IValue> given = signature.ArgumentsOn(stack);
  Tensor x = given[0].toTensor();
  const c10::IValue *dims = signature.Find(stack, "dim"), *dtype = signature.Find(stack, "dtype");
  if (x.layout() != at::kStrided || x.numel() <= kBlock ||
      c10::toRealValueType(x.scalar_type()) != at::kFloat) {
    return run();
  }
  const double p = given[1].isNone() ? 2 : given[1].toScalar().toDouble();
  const bool in_float32 =
      dtype == nullptr || dtype->isNone() || dtype->toScalarType() == at::kFloat;
  // A sum of small powers can be finite where the norms are not.
  if (!std::isfinite(p) || !in_float32 || (p < 1 && signature.family == "linalg__powsum"))
    return run();
  const auto listed = dims != nullptr && dims->isList() ? dims->toDimVector() : at::DimVector();
  const auto is_listed = at::dim_list_to_bitset(listed, x.dim());
  std::vector<int64_t> reduced;
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (listed.empty() || is_listed[d]) reduced.push_back(d);
  }
  std::ranges::sort(reduced, {}, [&](int64_t d) { return x.stride(d); });
  const auto terms = [&] {
    int64_t count = 1;
    for (const int64_t d : reduced) count *= x.size(d);
    return count;
  };
  if (terms() <= kBlock) return run();
  if (std::ssize(reduced) == x.dim() && x.is_non_overlapping_and_dense()) {
    at::DimVector shape(x.dim(), 1);
    shape[reduced[0]] = x.numel();
    x = x.as_strided(shape, at::DimVector(x.dim(), 1));
  }
  // The norm of order 0 counts, so its blocks' results are added.
  double order = p;
  for (const int64_t d : reduced) {
    while (x.size(d) > 1 && terms() > kBlock) {
      x = NormsOfBlocks(x, std::exchange(order, p == 0 ? 1 : p), d);
    }
  }
  given[0] = x;
  if (p == 0) given[1] = order;
  run();
}

// BLAS's dot product drifts too, by 0.01% at 64Mi terms.
void BlockwiseDot(const Signature& signature, Stack& stack, c10::function_ref<void()> run) {
  constexpr int64_t kTerms = 1 << 16;
  const std::span<c10::IValue> given = signature.ArgumentsOn(stack);
  const Tensor x = given[0].toTensor(), y = given[1].toTensor();
  if (given.size() != 2 || x.dim() != 1 || x.numel() <= kTerms || x.sizes() != y.sizes() ||
      x.dtype() != at::kFloat) {
    return run();
  }
  double total = 0;
  for (int64_t start = 0; start < x.numel(); start += kTerms) {
    total +=
        x.slice(0, start, start + kTerms).dot(y.slice(0, start, start + kTerms)).item<double>();
  }
  stack.pop_back();
  stack.back() = x.new_full({}, total);
}

// With channels last, batch norm sums a channel in one float32. With 4Mi values, as in a ResNet's
// first layer, its results are 0.15% off. Its first `images` arguments have the input's shape.
template <int images>
void WithChannelsFirst(const Signature& signature, Stack& stack, c10::function_ref<void()> run) {
  constexpr int64_t kMostTerms = 1 << 18;
  const std::span<c10::IValue> given = signature.ArgumentsOn(stack);
  const Tensor& input = given[images - 1].toTensor();
  const at::MemoryFormat format = input.suggest_memory_format();
  const c10::IValue* training = signature.Find(stack, "training");
  if (format == at::MemoryFormat::Contiguous || input.dtype() == at::kDouble ||
      input.numel() <= kMostTerms * input.size(1) || signature.parameters.back().is_out ||
      (training != nullptr && !training->toBool())) {
    return run();
  }
  for (c10::IValue& image : given.first(images)) image = image.toTensor().contiguous();
  run();
  c10::IValue& result = stack[stack.size() - signature.results.size()];
  result = MapTensors(result, [&](const Tensor& image) { return image.contiguous(format); });
}

// ---- The rest

// The kernel divides each row by the frequency of another.
void ScaledByFrequency(const Signature& signature, Stack& stack, c10::function_ref<void()> run) {
  constexpr int64_t kMax = 2;  // This mode does not scale.
  c10::IValue& scales = *signature.Find(stack, "scale_grad_by_freq");
  const c10::IValue* sparse = signature.Find(stack, "sparse");
  if (!scales.toBool() || signature.Find(stack, "mode")->toInt() == kMax ||
      (sparse != nullptr && sparse->toBool())) {
    return run();
  }
  const Tensor indices = signature.Find(stack, "indices")->toTensor();
  scales = false;
  run();
  const Tensor& grad = stack.back().toTensor();
  grad.div_(indices.reshape(-1).bincount({}, grad.size(0)).clamp_min_(1).unsqueeze(1));
}

// The kernel rounds a number to 16 bits if it comes first, as it does in `_foreach_mul_`.
void WithTheNumberSecond(const Signature& signature, Stack& stack, c10::function_ref<void()> run) {
  const std::span<c10::IValue> given = signature.ArgumentsOn(stack);
  if (given[1].isTensor() && given[0].toTensor().dim() == 0 &&
      at::isReducedFloatingType(given[1].toTensor().scalar_type())) {
    given[0].swap(given[1]);
  }
  run();
}

// Along an expanded dimension, the kernel gives some lines the median of others.
void WithoutExpansion(const Signature& signature, Stack& stack, c10::function_ref<void()> run) {
  c10::IValue& self = signature.ArgumentsOn(stack)[0];
  if (std::ranges::count(self.toTensor().strides(), 0) != 0) self = self.toTensor().contiguous();
  run();
}

// There is no complex kernel, but the sum of what is not NaN is an ordinary one.
void ComplexNansum(const Signature& signature, Stack& stack, c10::function_ref<void()> run) {
  const std::span<c10::IValue> given = signature.ArgumentsOn(stack);
  const Tensor& x = given[0].toTensor();
  if (!x.is_complex()) return run();
  const auto dims = given[1].isNone() ? std::vector<int64_t>() : given[1].toIntVector();
  Tensor sum = at::sum(x.masked_fill(x.isnan(), 0), dims, given[2].toBool(),
                       given[3].toOptional<at::ScalarType>());
  if (given.size() > 4) sum = given[4].toTensor().resize_(sum.sizes()).copy_(sum);
  stack.resize(stack.size() - given.size());
  stack.emplace_back(std::move(sum));
}

// The kernel divides by scale_result, where CUDA's multiplies, and lacks most kinds of scales.
void ScaledAsOnCuda(const Signature& signature, Stack& stack, c10::function_ref<void()> run) {
  const std::optional<ScaledProduct> product = ScaledProduct::Of(signature.ArgumentsOn(stack));
  if (!product) return run();
  stack.resize(stack.size() - signature.parameters.size());
  stack.emplace_back(product->Deliver(product->Compose()));
}

// A name with no overload stands for them all.
constexpr WorkaroundRow kWorkarounds[] = {
    {"aten::gelu.out", WithContiguousOut},
    {"aten::avg_pool3d.out", WithContiguousOut},
    {"aten::avg_pool3d_backward.grad_input", WithContiguousOut},
    {"aten::narrow_copy.out", WithContiguousOut},
    {"aten::_fft_c2c.out", WithContiguousOut},
    {"aten::_fused_sgd_", FusedStep},
    {"aten::_fused_adam_", FusedStep},
    {"aten::_fused_adamw_", FusedStep},
    {"aten::_fused_adagrad_", FusedStep},
    {"aten::linalg_vector_norm", BlockwiseNorm},
    {"aten::linalg__powsum", BlockwiseNorm},
    {"aten::norm", BlockwiseNorm},
    {"aten::native_batch_norm", WithChannelsFirst<1>},
    {"aten::_native_batch_norm_legit", WithChannelsFirst<1>},
    {"aten::_batch_norm_with_update", WithChannelsFirst<1>},
    {"aten::native_batch_norm_backward", WithChannelsFirst<2>},
    {"aten::batch_norm_backward", WithChannelsFirst<2>},
    {"aten::dot", BlockwiseDot},
    {"aten::vdot", BlockwiseDot},
    {"aten::_embedding_bag_backward", ScaledByFrequency},
    {"aten::_embedding_bag_dense_backward", ScaledByFrequency},
    {"aten::mul", WithTheNumberSecond},
    {"aten::nansum", ComplexNansum},
    {"aten::median", WithoutExpansion},
    {"aten::nanmedian", WithoutExpansion},
    {"aten::_scaled_mm", ScaledAsOnCuda},
    {"aten::_scaled_mm_v2", ScaledAsOnCuda},
};

}  // namespace

Workaround FindWorkaround(std::span<const WorkaroundRow> table, std::string_view op) {
  const auto found = std::ranges::find(table, op, &WorkaroundRow::op);
  return found != table.end() ? found->workaround : AsItIs;
}

Workaround WorkaroundFor(const Signature& signature) {
  const std::string_view name = signature.name;
  const Workaround of_overload = FindWorkaround(kWorkarounds, name);
  return of_overload != AsItIs ? of_overload
                               : FindWorkaround(kWorkarounds, name.substr(0, name.find('.')));
}

}  // namespace tenon
