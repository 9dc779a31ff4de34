// PyTorch and libraries call some operators on any device but the CPU, because CUDA has them. The
// CPU has no kernel to borrow, so each file here composes them of operators that have routes.
#ifndef TENON_OPS_COMPOSITE_COMMON_H_
#define TENON_OPS_COMPOSITE_COMMON_H_

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <optional>
#include <tuple>

namespace tenon {

using at::Tensor;
using MaybeTensor = const std::optional<Tensor>&;
using Two = std::tuple<Tensor, Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

inline bool Has(MaybeTensor tensor) { return tensor.has_value() && tensor->defined(); }

// CUDA's kernels compute in float32 and round once.
inline Tensor Wide(const Tensor& x) {
  return at::isReducedFloatingType(x.scalar_type()) ? x.to(at::kFloat) : x;
}

// The out= overload of a function that returns a new tensor.
template <auto function, typename = decltype(function)>
struct WithOut;
template <auto function, typename... Parameters>
struct WithOut<function, Tensor (*)(Parameters...)> {
  static Tensor& Run(Parameters... arguments, Tensor& out) {
    const Tensor result = function(arguments...);
    TORCH_CHECK(out.dtype() == result.dtype() && out.device() == result.device(),
                "Expected out to be ", result.dtype(), " on ", result.device(), ", but got ",
                out.dtype(), " on ", out.device());
    out.resize_(result.sizes());
    return out.copy_(result);
  }
};

template <auto function>
void WithOutOverload(torch::Library& m, const char* name, const char* out_name) {
  m.impl(name, function);
  m.impl(out_name, WithOut<function>::Run);
}

}  // namespace tenon

#endif  // TENON_OPS_COMPOSITE_COMMON_H_
