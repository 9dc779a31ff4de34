// Foresees the call that ops/kernels/attention.cc would make. A wrong guess costs only speed or
// memory, since both backends give the same result. So a symbolic size gets a stand-in and no
// guard, except for the head size: it is what kernels most often decline, and a model has only one.
#include "ops/composite/attention_support.h"

#include <c10/core/GradMode.h>
#include <c10/util/strides.h>

#include <array>
#include <cmath>

#include "ops/support.h"

namespace tenon {
namespace {

using at::TensorBase;
using Sizes = std::array<int64_t, 4>;

constexpr int64_t kSomeCount = 2, kSomeLength = 128;

int64_t SizeOr(const TensorBase& tensor, int64_t dim, int64_t stand_in) {
  return tensor.sym_size(dim).maybe_as_int().value_or(stand_in);
}

// The tensor's own, with 0 where it is broadcast to `shape`. Dense if any is symbolic.
Sizes StridesOf(const TensorBase& tensor, const Sizes& shape) {
  Sizes own{}, dense{};
  bool known = true;
  for (int64_t back = 1, step = 1; back <= tensor.dim(); ++back) {
    const int64_t dim = 4 - back, size = SizeOr(tensor, -back, shape[dim]);
    if (size != shape[dim]) continue;
    const std::optional<int64_t> stride = tensor.sym_stride(-back).maybe_as_int();
    known &= stride.has_value();
    own[dim] = stride.value_or(0);
    dense[dim] = step;
    step *= size;
  }
  return known ? own : dense;
}

// [B, H, L, E], stored as [B, L, H, E].
Sizes ByPosition(const Sizes& shape) {
  return {shape[1] * shape[2] * shape[3], shape[3], shape[1] * shape[3], 1};
}

}  // namespace

bool AttentionWouldBeStaged(const TensorBase& query, const TensorBase& key, const TensorBase& value,
                            const TensorBase& mask, bool causal, std::optional<double> scale) {
  if (!DeclinesAreWorthAvoiding() || !query.sym_size(3).has_hint()) return false;
  const int64_t batch = SizeOr(query, 0, kSomeCount);
  const int64_t heads = SizeOr(query, 1, SizeOr(key, 1, kSomeCount));
  const int64_t depth = query.sym_size(3).guard_int(__FILE__, __LINE__);
  const Sizes queries{batch, heads, SizeOr(query, 2, kSomeLength), depth};
  const Sizes keys{batch, SizeOr(key, 1, heads), SizeOr(key, 2, kSomeLength), depth};
  const Sizes scores{batch, heads, queries[2], keys[2]};

  KernelQuestion question(query.device());
  const c10::ScalarType dtype = query.scalar_type();
  const auto like = [&](const TensorBase& tensor, const Sizes& shape) {
    return question.Tensor(dtype, shape, StridesOf(tensor, shape));
  };
  const auto by_position = [&](const Sizes& shape) {
    return question.Tensor(dtype, shape, ByPosition(shape));
  };
  const Sizes rows{batch, heads, queries[2], 1};
  const bool query_by_position = StridesOf(query, queries)[1] < StridesOf(query, queries)[2];
  TenonAttention call{
      .out = query_by_position ? by_position(queries)
                               : question.Tensor(dtype, queries, c10::contiguous_strides(queries)),
      .query = like(query, queries),
      .key = like(key, keys),
      .value = like(value, keys),
      .logsumexp = question.Tensor(dtype == c10::kDouble ? dtype : c10::kFloat,
                                   c10::IntArrayRef(rows).slice(0, 3),
                                   c10::IntArrayRef(ByPosition(rows)).slice(0, 3)),
      .scale = scale.value_or(1 / std::sqrt(depth)),
      .causal = causal};
  if (mask.defined()) {
    const c10::ScalarType added = mask.scalar_type() == c10::kBool ? dtype : mask.scalar_type();
    call.mask = question.Tensor(added, scores, StridesOf(mask, scores));
  } else if (causal && queries[2] != keys[2]) {
    // Such a call takes efficient attention, with a mask of zeros.
    call.mask = question.Tensor(dtype, scores, {0, 0, 0, 1});
  }
  if (!question.MayBeTaken(&TenonKernels::attention, call)) return true;

  const bool wants_gradient = query.requires_grad() || key.requires_grad() || value.requires_grad();
  if (!wants_gradient || !c10::GradMode::is_enabled()) return false;
  call.grad_out = call.out;
  call.grad_query = by_position(queries);
  call.grad_key = call.grad_value = by_position(keys);
  return !question.MayBeTaken(&TenonKernels::attention_backward, call);
}

}  // namespace tenon
