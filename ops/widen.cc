#include "ops/widen.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <string_view>
#include <utility>

namespace tenon {
namespace {

bool IsNarrow(at::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kComplexHalf;
}

at::ScalarType Widened(at::ScalarType dtype) {
  return !IsNarrow(dtype) ? dtype : dtype == at::kComplexHalf ? at::kComplexFloat : at::kFloat;
}

// ATen has no error type for a missing dtype, only these wordings.
bool LacksNarrowKernel(const c10::Error& error) {
  const auto says = [&](std::string_view text) {
    return error.msg().find(text) != std::string::npos;
  };
  return (says("not implemented for '") || says("doesn't support tensors of type") ||
          says("Unsupported dtype")) &&
         (says("Half") || says("BFloat16"));
}

// CUDA refuses these in 16 bits too, since the answers would mean little.
bool IsLinearAlgebra(const Signature& signature) {
  return signature.name.find("linalg") != std::string::npos;
}

}  // namespace

void RunWidenedIfNeeded(const Signature& signature, Stack& stack, c10::function_ref<void()> run) {
  const std::span<c10::IValue> given = signature.ArgumentsOn(stack);
  std::optional<at::ScalarType> narrow;
  bool has_wide = false;
  for (const c10::IValue& value : given) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const at::Tensor& tensor = value.toTensor();
    if (IsNarrow(tensor.scalar_type())) {
      narrow = c10::toRealValueType(tensor.scalar_type());
    } else if (tensor.dim() > 0 && (tensor.is_floating_point() || tensor.is_complex())) {
      has_wide = true;
    }
  }
  // With both widths among the arguments, nothing says which the results should have.
  if (!narrow.has_value() || has_wide) {
    run();
    return;
  }
  const c10::SmallVector<c10::IValue, 8> arguments(given.begin(), given.end());
  const size_t base = stack.size() - arguments.size();
  try {
    run();
    return;
  } catch (const c10::Error& error) {
    if (!LacksNarrowKernel(error) || IsLinearAlgebra(signature)) throw;
  }

  Stack widened;
  for (const c10::IValue& value : arguments) {
    const bool converts = value.isTensor() && value.toTensor().defined();
    widened.push_back(converts ? value.toTensor().to(Widened(value.toTensor().scalar_type()))
                               : value);
  }
  stack.resize(base);
  std::ranges::copy(widened, std::back_inserter(stack));
  run();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!signature.parameters[i].written || widened[i].is(arguments[i])) continue;
    arguments[i].toTensor().resize_(widened[i].toTensor().sizes()).copy_(widened[i].toTensor());
  }
  for (size_t i = 0; i < signature.results.size(); ++i) {
    c10::IValue& result = stack[base + i];
    if (signature.results[i] >= 0) {
      result = arguments[signature.results[i]];
    } else if (result.isTensor() && result.toTensor().defined()) {
      const at::Tensor tensor = result.toTensor();
      if (tensor.scalar_type() == at::kFloat) result = tensor.to(*narrow);
      if (tensor.scalar_type() == at::kComplexFloat && *narrow == at::kHalf) {
        result = tensor.to(at::kComplexHalf);
      }
    }
  }
}

}  // namespace tenon
