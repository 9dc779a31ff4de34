#include "ops/result_shapes.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/DefaultDtype.h>

#include <string_view>

namespace tenon {
namespace {

constexpr size_t kMostRemembered = 1024;

bool IsNumber(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

template <typename... Values>
void AppendBytes(std::string& key, const Values&... values) {
  (key.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
}

// Appends all that a meta kernel can see of `value`. False for a kind of value that it cannot tell.
bool AppendKey(std::string& key, const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    AppendBytes(key, 't', tensor.scalar_type(), IsNumber(tensor), tensor.dim());
    for (int64_t d = 0; d < tensor.dim(); ++d) AppendBytes(key, tensor.size(d), tensor.stride(d));
  } else if (value.isInt() || value.isBool()) {
    AppendBytes(key, value.isInt() ? 'i' : 'b', value.toScalar().toLong());
  } else if (value.isDouble() || value.isComplexDouble()) {
    AppendBytes(key, value.isDouble() ? 'd' : 'c', value.toScalar().toComplexDouble());
  } else if (value.isString()) {
    AppendBytes(key, 's', value.toStringRef().size());
    key += value.toStringRef();
  } else if (value.isList()) {
    AppendBytes(key, 'l', value.toListRef().size());
    for (const c10::IValue& element : value.toListRef()) {
      if (!AppendKey(key, element)) return false;
    }
  } else {
    key += 'n';
    return value.isNone() || value.isTensor() || value.isGenerator() || value.isDevice();
  }
  return true;
}

c10::IValue OnMeta(const c10::IValue& value) {
  if (value.isGenerator()) return {};
  if (value.isDevice()) return c10::Device(c10::kMeta);
  return MapTensors(value, [](const at::Tensor& tensor) -> at::Tensor {
    if (IsNumber(tensor)) return tensor;
    return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  });
}

}  // namespace

std::optional<Stack> ResultShapes::For(std::span<const c10::IValue> arguments) {
  std::string key;
  AppendBytes(key, c10::get_default_dtype_as_scalartype());
  for (const c10::IValue& argument : arguments) {
    if (!AppendKey(key, argument)) return std::nullopt;
  }
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
  }
  // Inferring takes the GIL, and so may freeing a tensor that Python has seen: hold no lock.
  std::optional<Stack> shapes;
  if (const std::optional<Inferred> inferred = InferResults(op_, arguments)) {
    shapes = inferred->written.empty() ? inferred->results : inferred->written;
  }
  decltype(known_) forgotten;
  const std::lock_guard lock(mutex_);
  if (known_.size() >= kMostRemembered) forgotten.swap(known_);
  known_.try_emplace(std::move(key), shapes);
  return shapes;
}

std::optional<Inferred> InferResults(const c10::OperatorHandle& op,
                                     std::span<const c10::IValue> arguments) {
  Stack stack, written;
  try {
    for (const c10::IValue& argument : arguments) {
      const c10::AliasInfo* alias = op.schema().arguments()[stack.size()].alias_info();
      stack.push_back(OnMeta(argument));
      if (alias != nullptr && alias->isWrite()) written.push_back(stack.back());
    }
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  } catch (const std::exception& error) {
    if (std::string_view(error.what()).starts_with("KeyboardInterrupt")) throw;
    return std::nullopt;  // The next route raises ATen's own error, if there is one.
  }
  return Inferred{stack, written};
}

}  // namespace tenon
