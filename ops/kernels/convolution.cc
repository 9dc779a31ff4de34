// Convolution and its gradients. Results are laid out as the CPU's kernels lay them out.
#include "ops/kernels/convolution.h"

#include <array>

namespace tenon {
namespace {

std::optional<Tensor> Convolution(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                  const Integers& stride, const Integers& padding,
                                  const Integers& dilation, bool transposed,
                                  const Integers& output_padding, int64_t groups) {
  ConvolutionShape window{stride, padding, dilation, groups};
  if (!window.Resolve(input, weight, transposed, output_padding) || !window.suits_table ||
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
  ConvolutionShape window{stride, padding, dilation, groups};
  if (!window.Resolve(input, weight, transposed, output_padding) || !window.suits_table ||
      !grad.defined() || !IsAbsentOr(grad, window.shape, input.scalar_type())) {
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
