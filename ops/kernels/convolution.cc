// Convolution and its gradients. Results are laid out as the CPU's kernels lay them out.
#include <algorithm>
#include <array>

#include "ops/kernels/common.h"

namespace tenon {
namespace {

struct Window {
  // Fills in the rest, or returns false for a call that the kernels do not take.
  bool Resolve(const Tensor& input, const Tensor& weight, bool transposed,
               const Integers& output_padding) {
    const int64_t dims = input.dim() - 2;
    if (transposed || dims < 1 || dims > 3 || weight.dim() != input.dim() || input.numel() == 0 ||
        weight.numel() == 0 || !IsIn(input.scalar_type(), kFloats) ||
        weight.dtype() != input.dtype() || groups < 1 || groups > input.size(1) ||
        weight.size(0) % groups != 0 || weight.size(1) * groups != input.size(1) ||
        std::ranges::any_of(output_padding, [](int64_t extra) { return extra != 0; })) {
      return false;
    }
    for (Integers* list : {&stride, &padding, &dilation}) {
      if (list->size() == 1) list->resize(dims, int64_t{list->front()});
      const auto strange = [&](int64_t n) {
        return n < (list == &padding ? 0 : 1) || n > INT32_MAX;
      };
      if (std::ssize(*list) != dims || std::ranges::any_of(*list, strange)) return false;
    }
    shape = {input.size(0), weight.size(0)};
    for (int64_t d = 0; d < dims; ++d) {
      const int64_t room =
          input.size(d + 2) + 2 * padding[d] - dilation[d] * (weight.size(d + 2) - 1);
      if (room < 1) return false;
      shape.push_back((room - 1) / stride[d] + 1);
    }
    format = std::max(input.suggest_memory_format(), weight.suggest_memory_format());
    // For this layout, the result's depends on which of the CPU's kernels runs.
    return format != at::MemoryFormat::ChannelsLast3d;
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
};

std::optional<Tensor> Convolution(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                  const Integers& stride, const Integers& padding,
                                  const Integers& dilation, bool transposed,
                                  const Integers& output_padding, int64_t groups) {
  Window window{stride, padding, dilation, groups};
  if (!window.Resolve(input, weight, transposed, output_padding) ||
      !IsAbsentOr(bias, weight.size(0), input.scalar_type())) {
    return {};
  }
  const Tensor out = input.new_empty({0}).resize_(window.shape, window.format);
  KernelCall call(input.device());
  TenonConvolution arguments = window.Describe(call, input, weight);
  arguments.out = call.Out(out);
  arguments.bias = call.In(bias);
  return call.Run(&TenonKernels::convolution, arguments) ? std::optional(out) : std::nullopt;
}

std::optional<Three> ConvolutionBackward(const Tensor& grad, const Tensor& input,
                                         const Tensor& weight,
                                         const std::optional<Integers>& /*bias_sizes*/,
                                         const Integers& stride, const Integers& padding,
                                         const Integers& dilation, bool transposed,
                                         const Integers& output_padding, int64_t groups,
                                         std::array<bool, 3> wanted) {
  Window window{stride, padding, dilation, groups};
  if (!window.Resolve(input, weight, transposed, output_padding) || !grad.defined() ||
      !IsAbsentOr(grad, window.shape, input.scalar_type())) {
    return {};
  }
  const Three grads(NewIf(wanted[0], input, window.format), NewIf(wanted[1], weight, window.format),
                    wanted[2] ? weight.new_empty({weight.size(0)}) : Tensor());
  KernelCall call(input.device());
  TenonConvolution arguments = window.Describe(call, input, weight);
  arguments.out = call.In(grad);
  arguments.grad_in = call.Out(std::get<0>(grads));
  arguments.grad_weight = call.Out(std::get<1>(grads));
  arguments.grad_bias = call.Out(std::get<2>(grads));
  return call.Run(&TenonKernels::convolution_backward, arguments) ? std::optional(grads)
                                                                  : std::nullopt;
}

const AdapterTable kConvolution(TENON_KERNEL(convolution), {{"convolution", Typed(Convolution)}});
const AdapterTable kConvolutionBackward(TENON_KERNEL(convolution_backward),
                                        {{"convolution_backward", Typed(ConvolutionBackward)}});

}  // namespace
}  // namespace tenon
