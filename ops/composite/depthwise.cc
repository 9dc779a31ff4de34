// Depthwise convolution.
#include <ATen/ops/convolution.h>

#include "ops/composite/common.h"

namespace tenon {
namespace {

Tensor Depthwise(const Tensor& input, const Tensor& weight, at::IntArrayRef kernel_size,
                 const std::optional<Tensor>& bias, at::IntArrayRef stride, at::IntArrayRef padding,
                 at::IntArrayRef dilation) {
  return at::convolution(input, weight, bias, stride, padding, dilation, /*transposed=*/false,
                         at::DimVector(kernel_size.size(), 0), /*groups=*/input.size(1));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_conv_depthwise2d", Depthwise);
  m.impl("conv_depthwise3d", Depthwise);
}

}  // namespace
}  // namespace tenon
