#include "ops/fallback/widen.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/NestedTensorImpl.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "ops/result_shapes.h"

namespace tenon {
namespace {

using at::ScalarType;
using at::Tensor;
using Arguments = std::span<const c10::IValue>;

bool Is16Bit(ScalarType dtype) {
  const ScalarType real = c10::toRealValueType(dtype);
  return real == at::kHalf || real == at::kBFloat16;
}

bool Holds16Bits(Arguments values) {
  bool found = false;
  for (const c10::IValue& value : values) {
    ForEachTensor(value, [&](const Tensor& tensor) { found |= Is16Bit(tensor.scalar_type()); });
  }
  return found;
}

// Tensors of dtype `from` become `to`, and so do their complex counterparts.
struct Widening {
  ScalarType from, to = at::kFloat;
  // The dtypes of the results' tensors, in order. Those past its end are narrowed.
  std::vector<ScalarType> results;
  int cleared_flag = -1;  // A bool argument that must be false for the wider tensors.
  bool only_vectors = false;

  ScalarType Wide(ScalarType dtype) const {
    if (from == at::kHalf && dtype == at::kComplexHalf) return at::kComplexFloat;
    return dtype == from ? to : dtype;
  }
  ScalarType Result(size_t position, ScalarType dtype) const {
    if (dtype != to && dtype != at::kComplexFloat) return dtype;
    if (position < results.size()) return results[position];
    if (dtype == to) return from;
    return from == at::kHalf ? at::kComplexHalf : dtype;
  }
};

// The calls for which only CUDA has a kernel.
std::optional<Widening> WideningForCudasDtypes(const Signature& signature, Arguments given) {
  if (given.empty() || !given[0].isTensor() || !given[0].toTensor().defined()) return {};
  const ScalarType dtype = given[0].toTensor().scalar_type();
  if (dtype == at::kFloat) {
    const bool to_half = given.size() > 3 && signature.parameters[3].name == "input_dtype" &&
                         given[3].toScalarType() == at::kHalf;
    if (to_half) return Widening{at::kHalf};
  } else if (dtype == at::kHalf) {
    const bool to_float =
        given.size() > 2 && signature.parameters[2].name == "half_to_float" && given[2].toBool();
    if (to_float) return Widening{at::kHalf, at::kFloat, {at::kFloat}, 2};
  } else if (dtype == at::kBool) {
    if (signature.family == "abs") return Widening{at::kBool, at::kByte};
    if (signature.family == "trace") return Widening{at::kBool, at::kLong, {at::kLong}};
  } else if (at::isIntegralType(dtype, /*includeBool=*/false) && signature.family == "histc") {
    return Widening{dtype, at::kDouble};
  }
  return {};
}

// The floating dtypes among a call's arguments, without their complex halves.
struct Floats {
  void Add(ScalarType dtype) {
    const ScalarType real = c10::toRealValueType(dtype);
    if (!at::isFloatingType(real)) return;
    if (!Is16Bit(real)) {
      has_wider = true;
    } else if (narrow.value_or(real) == real) {
      narrow = real;
    } else {
      has_both = true;
    }
  }
  bool empty() const { return !narrow.has_value() && !has_wider; }

  std::optional<ScalarType> narrow;
  bool has_wider = false, has_both = false;
};

// As in type promotion, 0-dim inputs count only where there are no others.
Floats FloatsOf(const Signature& signature, Arguments given) {
  Floats inputs, zero_dim;
  for (size_t i = 0; i < given.size(); ++i) {
    if (signature.parameters[i].is_out) continue;
    ForEachTensor(given[i], [&](const Tensor& tensor) {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
      (tensor.dim() > 0 ? inputs : zero_dim).Add(tensor.scalar_type());
    });
  }
  Floats floats = inputs.empty() ? zero_dim : inputs;
  const int dtype = signature.PositionOf("dtype");
  const bool converts = dtype >= 0 && signature.parameters[dtype].is_dtype;
  // A reduction converts its input to `dtype`, or else to out's.
  if (converts && (!given[dtype].isNone() || signature.parameters.back().is_out)) floats = {};
  for (size_t i = 0; i < given.size(); ++i) {
    const Parameter& parameter = signature.parameters[i];
    if (parameter.is_dtype && !given[i].isNone()) floats.Add(given[i].toScalarType());
    if (!parameter.is_out) continue;
    ForEachTensor(given[i], [&](const Tensor& out) { floats.Add(out.scalar_type()); });
  }
  return floats;
}

std::optional<Widening> WideningOfMixed(const Signature& signature, const WidenRule& rule,
                                        Arguments given, ScalarType narrow) {
  Widening widening{.from = narrow, .only_vectors = rule.KeepsImages(signature, given)};
  for (const std::string_view name : rule.result_dtypes()) {
    const int source = signature.PositionOf(name);
    const bool is_given =
        source >= 0 && given[source].isTensor() && given[source].toTensor().defined();
    widening.results.push_back(is_given ? given[source].toTensor().scalar_type() : at::kFloat);
  }
  // 16-bit parameters with a wider input are an error, which the kernel raises.
  if (!rule.result_dtypes()[0].empty() && widening.results[0] != narrow) return {};
  return widening;
}

// Another library's operator may return any dtypes, and its meta kernel says which.
std::optional<Widening> WideningOfTraced(const Signature& signature, const Inferred& traced,
                                         ScalarType narrow) {
  if (!Holds16Bits(traced.results) && !Holds16Bits(traced.written)) return {};
  Widening widening{narrow};
  for (size_t i = 0; i < traced.results.size(); ++i) {
    if (signature.results[i] >= 0) continue;
    ForEachTensor(traced.results[i],
                  [&](const Tensor& each) { widening.results.push_back(each.scalar_type()); });
  }
  return widening;
}

std::optional<Widening> WideningOf16Bits(const c10::OperatorHandle& op, const Signature& signature,
                                         const WidenRule& rule, Arguments given) {
  const Floats floats = FloatsOf(signature, given);
  if (!floats.narrow.has_value() || floats.has_both) return {};
  if (!rule.result_dtypes().empty()) return WideningOfMixed(signature, rule, given, *floats.narrow);
  const bool is_foreign = signature.family.empty();
  if (const auto traced = is_foreign ? InferResults(op, given) : std::nullopt) {
    return WideningOfTraced(signature, *traced, *floats.narrow);
  }
  // The kernel promotes such a call to the wider dtype by itself, or refuses it.
  if (floats.has_wider) return {};
  if (is_foreign && std::ranges::count(signature.results, -1) != 0) {
    TORCH_WARN_ONCE(
        signature.name, " has no ", c10::kPrivateUse1,
        " kernel, so its CPU kernel gets float32 copies of 16-bit ",
        "tensors. It has no fake kernel either, so its float32 results are taken to be ",
        *floats.narrow, " ones. If that is wrong, register one of the two.");
  }
  return Widening{*floats.narrow};
}

// Only a composite kernel gets tensors that are traced, or followed by autograd.
bool IsPlain(const Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.requires_grad() &&
         !at::isTensorSubclassLike(tensor);
}

Tensor BufferOf(const Tensor& nested) {
  return at::native::get_nested_tensor_impl(nested)->get_unsafe_storage_as_tensor();
}

Tensor Converted(const Tensor& tensor, ScalarType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  // ATen converts only contiguous ones.
  if (tensor.is_nested() && tensor.is_cpu()) {
    const auto* nested = at::native::get_nested_tensor_impl(tensor);
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        BufferOf(tensor).to(dtype), nested->get_nested_sizes(), nested->get_nested_strides(),
        nested->get_storage_offsets());
  }
  if (!IsPlain(tensor) || tensor.numel() == 0 || std::ranges::count(tensor.strides(), 0) == 0) {
    return tensor.to(dtype);
  }
  // An expanded tensor stays one: it may be far larger than its storage.
  at::DimVector stored(tensor.sizes());
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) == 0) stored[d] = 1;
  }
  return tensor.as_strided(stored, tensor.strides()).to(dtype).expand(tensor.sizes());
}

void WriteBack(const Tensor& original, const Tensor& wide) {
  if (original.is_nested()) {
    BufferOf(original).copy_(BufferOf(wide));
  } else if (original.is_sparse() && original.sizes() == wide.sizes() &&
             original._indices().equal(wide._indices())) {
    // copy_ would give it new values, and leave its aliases with the old.
    original._values().copy_(wide._values());
  } else {
    if (!original.is_sparse() && original.sym_sizes() != wide.sym_sizes()) {
      original.resize__symint(wide.sym_sizes());
      if (IsPlain(wide) && wide.is_non_overlapping_and_dense())
        original.as_strided_(wide.sizes(), wide.strides());
    }
    original.copy_(wide);
  }
}

// An elementwise kernel would refuse these, but sees only copies.
void CheckOverlap(const Signature& signature, Arguments given) {
  for (size_t i = 0; i < given.size(); ++i) {
    if (!signature.parameters[i].written || !given[i].isTensor() || !IsPlain(given[i].toTensor()))
      continue;
    for (const c10::IValue& other : given) {
      ForEachTensor(other, [&](const Tensor& each) {
        if (IsPlain(each)) at::assert_no_partial_overlap(given[i].toTensor(), each);
      });
    }
  }
}

void RunWidened(const Signature& signature, const Widening& widening, Stack& stack,
                c10::function_ref<void()> run) {
  const std::span<c10::IValue> on_stack = signature.ArgumentsOn(stack);
  const Stack given(on_stack.begin(), on_stack.end());
  const size_t base = stack.size() - given.size();
  // A tensor that is passed twice gets one copy.
  ska::flat_hash_map<const c10::TensorImpl*, Tensor> copies;
  const auto copy_of = [&](const Tensor& tensor) {
    const ScalarType dtype = widening.Wide(tensor.scalar_type());
    if (dtype == tensor.scalar_type() || (widening.only_vectors && tensor.dim() > 1)) return tensor;
    Tensor& copy = copies[tensor.unsafeGetTensorImpl()];
    if (!copy.defined()) copy = Converted(tensor, dtype);
    return copy;
  };
  for (size_t i = 0; i < given.size(); ++i) {
    const bool is_dtype = signature.parameters[i].is_dtype && !given[i].isNone();
    on_stack[i] = is_dtype ? widening.Wide(given[i].toScalarType()) : MapTensors(given[i], copy_of);
  }
  if (widening.cleared_flag >= 0) on_stack[widening.cleared_flag] = false;
  run();
  for (size_t i = 0; i < given.size(); ++i) {
    if (!signature.parameters[i].written) continue;
    ForEachTensor(given[i], [&](const Tensor& original) {
      if (const Tensor wide = copy_of(original); !wide.is_same(original)) WriteBack(original, wide);
    });
  }
  copies.clear();
  for (size_t i = 0, position = 0; i < signature.results.size(); ++i) {
    c10::IValue& result = stack[base + i];
    if (signature.results[i] >= 0) {
      result = given[signature.results[i]];
      continue;
    }
    // A gradient that was not asked for keeps its place in the list of dtypes.
    if (!signature.family.empty()) position = i;
    result = MapTensors(result, [&](const Tensor& wide) {
      return Converted(wide, widening.Result(position++, wide.scalar_type()));
    });
  }
}

}  // namespace

void RunWidenedIfNeeded(const c10::OperatorHandle& op, const Signature& signature,
                        const WidenRule& rule, Stack& stack, c10::function_ref<void()> run) {
  const Arguments given = signature.ArgumentsOn(stack);
  std::optional<Widening> widening = WideningForCudasDtypes(signature, given);
  if (!widening.has_value() && !rule.Keeps16Bits(signature, given)) {
    widening = WideningOf16Bits(op, signature, rule, given);
  }
  if (!widening.has_value()) return run();
  if (op.hasTag(at::Tag::pointwise)) CheckOverlap(signature, given);
  RunWidened(signature, *widening, stack, run);
}

}  // namespace tenon
