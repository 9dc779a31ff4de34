// The ATen side of a driver kernel.
//
// An adapter serves one operator overload, and is tried first while the driver has the kernel that
// it names. It runs with the call's device current and its tensors on that device, but for 0-dim
// CPU tensors that are only read, and CPU indices. It keeps ATen's meaning exactly, or declines
// having changed nothing, and the next route runs the call and raises ATen's own errors.
//
// For a structured operator, an adapter of the out= overload serves the functional and in-place
// ones too: ATen checks their arguments, allocates the result and calls it.
#ifndef TENON_OPS_ADAPTER_H_
#define TENON_OPS_ADAPTER_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <tenon/driver.h>

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace tenon {

// Returns false to decline. Otherwise it has added the results, unless they are all written
// arguments, which the router returns by itself. It must not change `arguments`.
using Adapter =
    std::function<bool(std::span<const c10::IValue> arguments, std::vector<c10::IValue>& results)>;

// Names an entry of the driver's kernel table: TENON_KERNEL(matmul).
#define TENON_KERNEL(entry) (::tenon::KernelId{offsetof(TenonKernels, entry), #entry})
struct KernelId {
  size_t offset;
  const char* name;
};
bool DriverHas(KernelId kernel);

// For static initialisers. `op` is an ATen name with its overload, such as "addmm.out".
void AddAdapter(std::string op, KernelId needs, Adapter adapter);

struct AdapterEntry {
  KernelId needs;
  Adapter adapter;
};
using AdapterMap = std::map<std::string, AdapterEntry>;
// By operator, whether or not the driver has their kernels.
const AdapterMap& Adapters();

namespace adapter_internal {

template <typename T>
decltype(auto) Unbox(const c10::IValue& value) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    static const at::Tensor undefined;
    return value.isNone() ? undefined : value.toTensor();
  } else {
    return value.to<T>();
  }
}

template <typename T>
void Box(T&& value, std::vector<c10::IValue>& results) {
  if constexpr (requires { std::tuple_size<std::decay_t<T>>::value; }) {
    std::apply([&](auto&... each) { (results.emplace_back(std::move(each)), ...); }, value);
  } else {
    results.emplace_back(std::forward<T>(value));
  }
}

}  // namespace adapter_internal

// Makes an adapter of a function with a parameter for each argument of the schema: at::Tensor
// (undefined for None), at::Scalar, int64_t, double, bool, std::string, at::ScalarType, and
// std::vector or std::optional of those. It returns bool where its results are written arguments,
// and otherwise a std::optional of its result, or of a tuple of them.
template <typename Result, typename... Parameters>
Adapter Typed(Result (*function)(Parameters...)) {
  return [function](std::span<const c10::IValue> arguments,
                    [[maybe_unused]] std::vector<c10::IValue>& results) {
    TORCH_INTERNAL_ASSERT(arguments.size() == sizeof...(Parameters));
    Result result = [&]<size_t... i>(std::index_sequence<i...>) {
      return function(adapter_internal::Unbox<std::decay_t<Parameters>>(arguments[i])...);
    }(std::index_sequence_for<Parameters...>());
    if constexpr (std::is_same_v<Result, bool>) {
      return result;
    } else {
      if (result.has_value()) adapter_internal::Box(std::move(*result), results);
      return result.has_value();
    }
  };
}

}  // namespace tenon

#endif  // TENON_OPS_ADAPTER_H_
