// A call of _scaled_mm or _scaled_mm_v2, with the meaning that it has on CUDA, for every route.
//
// CUDA refuses most layouts, sizes that are no multiple of 16, and some mixes of dtypes and of
// scales. Those calls have one clear meaning, and the CPU takes many of them, so they are taken.
#ifndef TENON_OPS_FLOAT8_PRODUCT_H_
#define TENON_OPS_FLOAT8_PRODUCT_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <span>

namespace tenon {

// With the summed dimension last, so the second factor is transposed. Element [i,k] has the scale
// scales[i / block_rows, k / block_depth].
struct ScaledFactor {
  at::Tensor matrix, scales;
  int64_t block_rows, block_depth;
};

struct ScaledProduct {
  // From the arguments of any overload. Throws if they make no sense. Nothing for a format that
  // the ABI lacks, such as float4 or MX scales, which is left to the CPU's kernel.
  static std::optional<ScaledProduct> Of(std::span<const c10::IValue> arguments);

  // The dtype of the sums that Deliver takes. A float8 result is made from float32 ones.
  at::ScalarType sum_dtype() const { return c10::isFloat8Type(dtype) ? at::kFloat : dtype; }
  // The sums with their bias, by ordinary operators.
  at::Tensor Compose() const;
  // The operator's result. It may change `sums`.
  at::Tensor Deliver(const at::Tensor& sums) const;

  ScaledFactor a, b;
  at::Tensor bias, result_scale, out;  // Each may be undefined.
  at::ScalarType dtype;
  bool fast_accumulation;
};

}  // namespace tenon

#endif  // TENON_OPS_FLOAT8_PRODUCT_H_
