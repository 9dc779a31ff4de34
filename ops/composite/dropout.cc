// Dropout. The CPU's kernel takes no generator, and would draw from the CPU's.
#include <ATen/ops/empty_like.h>

#include "ops/composite/common.h"

namespace tenon {
namespace {

Two DropWith(const Tensor& input, double keep, std::optional<at::Generator> generator,
             at::ScalarType mask_dtype) {
  const Tensor mask = at::empty_like(input, mask_dtype).bernoulli_(keep, std::move(generator));
  return {(input * mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

Two NativeDropout(const Tensor& input, double p, std::optional<bool> train) {
  TORCH_CHECK(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  if (!train.value_or(true)) return {input.clone(), at::empty_like(input, at::kBool).fill_(true)};
  return DropWith(input, 1 - p, std::nullopt, at::kBool);
}

Two FusedDropout(const Tensor& input, double keep, std::optional<at::Generator> generator) {
  return DropWith(input, keep, std::move(generator), at::kByte);
}

Tensor MaskedScale(const Tensor& input, const Tensor& mask, double scale) {
  return (input * mask).mul_(scale);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("native_dropout", NativeDropout);
  m.impl("_fused_dropout", FusedDropout);
  m.impl("_masked_scale", MaskedScale);
}

}  // namespace
}  // namespace tenon
