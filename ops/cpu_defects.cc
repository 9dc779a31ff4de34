#include "ops/cpu_defects.h"

#include <ATen/OpMathType.h>
#include <ATen/core/Tensor.h>

#include <string_view>
#include <utility>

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

constexpr std::pair<std::string_view, Workaround> kWorkarounds[] = {
    {"aten::gelu.out", WithContiguousOut},
    {"aten::avg_pool3d.out", WithContiguousOut},
    {"aten::avg_pool3d_backward.grad_input", WithContiguousOut},
    {"aten::narrow_copy.out", WithContiguousOut},
    {"aten::_fft_c2c.out", WithContiguousOut},
    {"aten::_fused_sgd_", FusedStep},
    {"aten::_fused_adam_", FusedStep},
    {"aten::_fused_adamw_", FusedStep},
    {"aten::_fused_adagrad_", FusedStep},
};

}  // namespace

Workaround WorkaroundFor(const Signature& signature) {
  const std::string_view name = signature.name;
  for (const auto& [op, workaround] : kWorkarounds) {
    if (op == name || op == name.substr(0, name.find('.'))) return workaround;
  }
  return AsItIs;
}

}  // namespace tenon
