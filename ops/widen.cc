#include "ops/widen.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/sum.h>

#include <algorithm>
#include <string_view>
#include <utility>

namespace tenon {
namespace {

using at::ScalarType;

// Tensors of dtype `from` become `to`, and so do their complex counterparts.
struct Widening {
  ScalarType from, to;
  bool narrows_results = true;
  // An argument that must change with the tensors.
  std::optional<std::pair<size_t, c10::IValue>> argument;

  ScalarType Wide(ScalarType dtype) const {
    if (from == at::kHalf && dtype == at::kComplexHalf) return at::kComplexFloat;
    return dtype == from ? to : dtype;
  }
  ScalarType Narrow(ScalarType dtype) const {
    if (from == at::kHalf && dtype == at::kComplexFloat) return at::kComplexHalf;
    return dtype == to ? from : dtype;
  }
};

bool Is(const Signature& signature, std::string_view op) {
  const std::string_view name = signature.name;
  return name.substr(0, name.find('.')) == op;
}

// The few calls that are known to need it, and whose errors would not say so.
std::optional<Widening> KnownWidening(const Signature& signature,
                                      std::span<const c10::IValue> given) {
  const ScalarType dtype = given[0].toTensor().scalar_type();
  if (dtype == at::kFloat) {
    const bool to_half = given.size() > 3 && signature.parameters[3].name == "input_dtype" &&
                         given[3].toScalarType() == at::kHalf;
    if (to_half) return Widening{at::kHalf, at::kFloat, true, {{3, at::kFloat}}};
  } else if (dtype == at::kHalf) {
    const bool to_float =
        given.size() > 2 && signature.parameters[2].name == "half_to_float" && given[2].toBool();
    if (to_float) return Widening{at::kHalf, at::kFloat, false, {{2, false}}};
  } else if (dtype == at::kBool) {
    if (Is(signature, "aten::abs")) return Widening{at::kBool, at::kByte};
    if (Is(signature, "aten::trace")) return Widening{at::kBool, at::kLong, false};
  } else if (at::isIntegralType(dtype, /*includeBool=*/false) && Is(signature, "aten::histc")) {
    return Widening{dtype, at::kDouble};
  }
  return std::nullopt;
}

// Empty also where both widths are among the arguments: nothing says which the results should have.
std::optional<Widening> WideningOf16Bits(std::span<const c10::IValue> given) {
  std::optional<Widening> widening;
  for (const c10::IValue& value : given) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const at::Tensor& tensor = value.toTensor();
    const ScalarType real = c10::toRealValueType(tensor.scalar_type());
    if (real == at::kHalf || real == at::kBFloat16) {
      widening = Widening{real, at::kFloat};
    } else if (tensor.dim() > 0 && at::isFloatingType(real)) {
      return std::nullopt;
    }
  }
  return widening;
}

// ATen has no error type for a missing dtype, only these wordings. CUDA refuses linear algebra in
// 16 bits too, since the answers would mean little.
bool LacksOnly16Bits(const Signature& signature, const c10::Error& error) {
  const auto says = [&](std::string_view text) {
    return error.msg().find(text) != std::string::npos;
  };
  return (says("not implemented for '") || says("doesn't support tensors of type") ||
          says("Unsupported dtype")) &&
         (says("Half") || says("BFloat16")) && signature.name.find("linalg") == std::string::npos;
}

void RunWidened(const Signature& signature, const Widening& widening, const Stack& arguments,
                Stack& stack, c10::function_ref<void()> run) {
  Stack widened = arguments;
  for (c10::IValue& value : widened) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    value = value.toTensor().to(widening.Wide(value.toTensor().scalar_type()));
  }
  if (widening.argument.has_value()) widened[widening.argument->first] = widening.argument->second;
  const size_t base = stack.size();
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
    } else if (widening.narrows_results && result.isTensor() && result.toTensor().defined()) {
      result = result.toTensor().to(widening.Narrow(result.toTensor().scalar_type()));
    }
  }
}

// No wider dtype helps here, but the sum of what is not NaN is an ordinary one.
at::Tensor ComplexNansum(std::span<const c10::IValue> given) {
  const at::Tensor& x = given[0].toTensor();
  const auto dims = given[1].isNone() ? std::vector<int64_t>() : given[1].toIntVector();
  const auto dtype = given[3].toOptional<ScalarType>();
  const ScalarType wide = x.scalar_type() == at::kComplexHalf ? at::kComplexFloat : x.scalar_type();
  const at::Tensor sum =
      at::sum(x.to(wide).masked_fill(x.to(wide).isnan(), 0), dims, given[2].toBool())
          .to(dtype.value_or(x.scalar_type()));
  return given.size() > 4 ? given[4].toTensor().resize_(sum.sizes()).copy_(sum) : sum;
}

}  // namespace

void RunWidenedIfNeeded(const Signature& signature, Stack& stack, c10::function_ref<void()> run) {
  const std::span<c10::IValue> given = signature.ArgumentsOn(stack);
  const size_t base = stack.size() - given.size();
  if (given.empty() || !given[0].isTensor() || !given[0].toTensor().defined()) {
    run();
    return;
  }
  if (given[0].toTensor().is_complex() && Is(signature, "aten::nansum")) {
    at::Tensor sum = ComplexNansum(given);
    stack.resize(base);
    stack.emplace_back(std::move(sum));
    return;
  }
  const std::optional<Widening> known = KnownWidening(signature, given);
  const std::optional<Widening> widening = known.has_value() ? known : WideningOf16Bits(given);
  if (!widening.has_value()) {
    run();
    return;
  }
  const Stack arguments(given.begin(), given.end());
  if (!known.has_value()) {
    try {
      run();
      return;
    } catch (const c10::Error& error) {
      if (!LacksOnly16Bits(signature, error)) throw;
    }
  }
  stack.resize(base);
  RunWidened(signature, *widening, arguments, stack, run);
}

}  // namespace tenon
