// Fused attention and its gradient. Results are laid out as the CPU's kernels lay them out.
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty_like.h>

#include <array>
#include <cmath>

#include "device/driver/current_device.h"
#include "ops/kernels/common.h"

namespace tenon {
namespace {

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

}  // namespace
}  // namespace tenon
