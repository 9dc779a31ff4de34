// A second derivative for attention with dropout or in float64, as for a gradient penalty.
//
// The fused kernels stand in for torch's math backend there, and that has one. So a backward pass
// that records its graph is composed of other operators, and holds all the scores.
#include <ATen/OpMathType.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/ones.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cmath>
#include <limits>
#include <string_view>

#include "ops/attention/pass.h"

namespace tenon::attention {
namespace {

using at::Tensor;

// An operator, so that it runs beneath torch.func's transforms. Flash attention has no `offset`.
Tensor Kept(const Tensor& seed, const std::optional<Tensor>& offset, double probability,
            at::IntArrayRef shape) {
  const c10::DeviceGuard device(seed.device());
  const Coins coins = CoinsOfMathBackend(seed.device());
  Dropout dropout =
      offset ? DropoutOf(probability, coins, seed, *offset) : DropoutOf(probability, coins, seed);
  dropout.Recall();
  return KeptWeights(dropout, {shape[0], shape[1], shape[2], shape[3]}).Next({0, shape[2]});
}

// For flash attention's backward operator and efficient attention's.
void Backward(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
              torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const auto given = [&](std::string_view name) {
    return arguments[op.schema().argumentIndexWithName(name).value()];
  };
  const Tensor grad_out = arguments[0].toTensor(), query = given("query").toTensor();
  const double probability = given("dropout_p").toDouble();
  const bool replaces_math = probability != 0 || query.scalar_type() == at::kDouble;
  const bool flash = !op.schema().argumentIndexWithName("attn_bias");
  // The kernel refuses that, and the sums below would leave it out.
  const bool for_bias = !flash && given("grad_input_mask").toBoolList()[3];
  if (!at::GradMode::is_enabled() || !replaces_math || for_bias || !grad_out.defined() ||
      query.key_set().has(c10::DispatchKey::Python)) {
    op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
    return;
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::ScalarType dtype = query.scalar_type(), wide = at::toOpMathType(dtype);
  const int64_t groups = given("key").toTensor().size(1), share = query.size(1) / groups;
  const Tensor q = query.to(wide), grad = grad_out.to(wide);
  const Tensor k = given("key").toTensor().to(wide).repeat_interleave(share, 1);
  const Tensor v = given("value").toTensor().to(wide).repeat_interleave(share, 1);
  const double scale = given("scale").toOptional<double>().value_or(1 / std::sqrt(q.size(3)));

  Tensor scores = q.matmul(k.mT()).mul(scale);
  if (!flash && given("attn_bias").toTensor().defined()) {
    scores = scores.add(given("attn_bias").toTensor());
  }
  if (given("is_causal").toBool()) {
    const Tensor all = at::ones({q.size(2), k.size(2)}, q.options().dtype(at::kBool));
    const Tensor hidden = all.triu(1 + (flash ? k.size(2) - q.size(2) : 0));
    scores = scores.masked_fill(hidden, -std::numeric_limits<double>::infinity());
  }
  const Tensor weights = at::_safe_softmax(scores, 3);
  Tensor dropped = weights;
  if (probability != 0) {
    static const auto kept = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("tenon::_kept_weights", "")
                                 .typed<decltype(Kept)>();
    const auto offset = flash ? std::nullopt : std::optional(given("philox_offset").toTensor());
    const Tensor mask =
        kept.call(given("philox_seed").toTensor(), offset, probability, scores.sizes());
    dropped = weights.mul(mask).div(1 - probability);
  }
  const Tensor moves = grad.matmul(v.mT()).mul(dropped);
  const Tensor slopes = moves.sub(weights.mul(moves.sum(3, true))).mul(scale);
  const auto of_keys = [&](const Tensor& left, const Tensor& right) {
    return left.mT().matmul(right).unflatten(1, {groups, share}).sum(2).to(dtype);
  };
  torch::jit::drop(*stack, arguments.size());
  torch::jit::push(*stack, slopes.matmul(k).to(dtype), of_keys(slopes, q), of_keys(dropped, grad));
  if (!flash) stack->emplace_back(Tensor());
}

TORCH_LIBRARY_FRAGMENT(tenon, m) {
  m.def("_kept_weights(Tensor seed, Tensor? offset, float p, int[4] shape) -> Tensor");
  m.impl("_kept_weights", c10::DispatchKey::CompositeExplicitAutograd, Kept);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) {
  for (const char* name : {"_scaled_dot_product_flash_attention_backward",
                           "_scaled_dot_product_efficient_attention_backward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<Backward>());
  }
}

}  // namespace
}  // namespace tenon::attention
