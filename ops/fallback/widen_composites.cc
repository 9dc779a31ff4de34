// Composite operators that need more in 16 bits than that each of their parts is right.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cross_entropy_loss_native.h>
#include <torch/library.h>

#include <utility>

namespace tenon {
namespace {

using at::Tensor;

// With smoothing or probabilities, ATen adds up every row's loss before it
// divides, which overflows float16. Under autocast those sums are in float32 already.

Tensor CrossEntropy(const Tensor& logits, const Tensor& target, const std::optional<Tensor>& weight,
                    int64_t reduction, c10::SymInt ignore_index, double smoothing) {
  const bool weighted = weight.has_value() && weight->defined();
  const bool overflows =
      logits.dtype() == at::kHalf && (!weighted || weight->dtype() == at::kHalf) &&
      (target.is_floating_point() ? target.dtype() == at::kHalf : smoothing > 0) &&
      c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastPrivateUse1);
  const auto given = [&](const Tensor& x) {
    return overflows && x.is_floating_point() ? x.to(at::kFloat) : x;
  };
  const Tensor loss = at::native::cross_entropy_loss_symint(
      given(logits), given(target), weighted ? given(*weight) : weight, reduction,
      std::move(ignore_index), smoothing);
  return overflows ? loss.to(at::kHalf) : loss;
}

// In forward-mode differentiation, a norm's float32 statistics promote its tangent. A copy gives
// that the result's dtype again.
void NormWithNarrowTangent(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  const Tensor& result = stack->back().toTensor();
  const Tensor& tangent = result._fw_grad(/*level=*/0);
  if (tangent.defined() && tangent.dtype() != result.dtype()) {
    stack->back() = result.to(result.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  }
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  m.impl("cross_entropy_loss", CrossEntropy);
  for (const char* name : {"batch_norm", "group_norm", "layer_norm"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<NormWithNarrowTangent>());
  }
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("cross_entropy_loss", CrossEntropy); }

}  // namespace
}  // namespace tenon
