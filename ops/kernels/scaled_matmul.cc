// _scaled_mm and _scaled_mm_v2 on the driver's scaled_matmul.
#include "ops/float8/cast.h"
#include "ops/float8/product.h"
#include "ops/kernels/common.h"

namespace tenon {
namespace {

bool Multiply(const ScaledProduct& product, const Tensor& sums) {
  const ScaledFactor &a = product.a, &b = product.b;
  KernelCall call(sums.device());
  const TenonTensor* out = call.Out(sums);
  const TenonScales of_a{sizeof(TenonScales), call.In(a.scales), a.block_rows, a.block_depth};
  const TenonScales of_b{sizeof(TenonScales), call.In(b.scales.t()), b.block_depth, b.block_rows};
  return call.Run(&TenonKernels::scaled_matmul, {.out = out,
                                                 .a = DescribeFloat8(call, a.matrix),
                                                 .b = DescribeFloat8(call, b.matrix.t()),
                                                 .a_scales = &of_a,
                                                 .b_scales = &of_b,
                                                 .bias = call.In(product.bias),
                                                 .fast_accumulation = product.fast_accumulation});
}

bool ScaledMm(std::span<const c10::IValue> arguments, std::vector<c10::IValue>& results) {
  const std::optional<ScaledProduct> product = ScaledProduct::Of(arguments);
  if (!product) return false;
  const auto& [a, b, bias, result_scale, out, dtype, fast] = *product;
  const std::array shape = {a.matrix.size(0), b.matrix.size(0)};
  Tensor sums;
  if (a.matrix.numel() == 0 || b.matrix.numel() == 0) {
    sums = product->Compose();
  } else if (out.defined() && out.sizes().equals(shape) && dtype == product->sum_dtype() &&
             Writable(out, {a.matrix, b.matrix, a.scales, b.scales, bias})) {
    return Multiply(*product, out);
  } else {
    sums = NewTensor(a.matrix, shape, product->sum_dtype());
    if (!Multiply(*product, sums)) return false;
  }
  results.emplace_back(product->Deliver(sums));
  return true;
}

const AdapterTable kScaledMatmul(TENON_KERNEL(scaled_matmul), {
                                                                  {"_scaled_mm", ScaledMm},
                                                                  {"_scaled_mm.out", ScaledMm},
                                                                  {"_scaled_mm_v2", ScaledMm},
                                                                  {"_scaled_mm_v2.out", ScaledMm},
                                                              });

}  // namespace
}  // namespace tenon
