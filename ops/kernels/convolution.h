// The shapes of a convolution, for the table's adapters and the portable ones.
#ifndef TENON_OPS_KERNELS_CONVOLUTION_H_
#define TENON_OPS_KERNELS_CONVOLUTION_H_

#include <algorithm>

#include "ops/kernels/common.h"

namespace tenon {

struct ConvolutionShape {
  // Fills in the rest, or returns false for a call that no kernel takes.
  bool Resolve(const Tensor& input, const Tensor& weight, bool transposed, Integers extra) {
    const int64_t dims = input.dim() - 2;
    if (dims < 1 || dims > 3 || weight.dim() != input.dim() || weight.numel() == 0 ||
        std::ranges::count(input.sizes().slice(1), 0) != 0 || !IsIn(input.scalar_type(), kFloats) ||
        weight.dtype() != input.dtype() || groups < 1 || groups > input.size(1) ||
        weight.size(0) % groups != 0 ||
        (transposed ? weight.size(0) : weight.size(1) * groups) != input.size(1)) {
      return false;
    }
    if (!transposed && std::ranges::count(extra, 0) == std::ssize(extra)) extra = {0};
    for (Integers* list : {&stride, &padding, &dilation, &extra}) {
      if (list->size() == 1) list->resize(dims, int64_t{list->front()});
      const auto strange = [&](int64_t n) {
        return n < (list == &padding || list == &extra ? 0 : 1) || n > INT32_MAX;
      };
      if (std::ssize(*list) != dims || std::ranges::any_of(*list, strange)) return false;
    }
    shape = {input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
    for (int64_t d = 0; d < dims; ++d) {
      const int64_t size = input.size(d + 2), reach = dilation[d] * (weight.size(d + 2) - 1);
      const int64_t room = transposed
                               ? (size - 1) * stride[d] - 2 * padding[d] + reach + extra[d] + 1
                               : size + 2 * padding[d] - reach;
      if (room < 1 || extra[d] >= (transposed ? std::max(stride[d], dilation[d]) : 1)) return false;
      shape.push_back(transposed ? room : (room - 1) / stride[d] + 1);
    }
    format = std::max(input.suggest_memory_format(), weight.suggest_memory_format());
    // For the last, the result's layout depends on which of the CPU's kernels runs.
    suits_table = !transposed && input.numel() > 0 && format != at::MemoryFormat::ChannelsLast3d;
    return true;
  }

  TenonConvolution Describe(KernelCall& call, const Tensor& input, const Tensor& weight) const {
    return {.in = call.In(input),
            .weight = call.In(weight),
            .stride = stride.data(),
            .padding = padding.data(),
            .dilation = dilation.data(),
            .groups = groups};
  }

  Integers stride, padding, dilation;
  int64_t groups;
  Integers shape;  // The result's.
  at::MemoryFormat format;
  bool suits_table;
};

}  // namespace tenon

#endif  // TENON_OPS_KERNELS_CONVOLUTION_H_
