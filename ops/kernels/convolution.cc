// Convolution and its gradients. Results are laid out as the CPU's kernels lay them out.
#include "ops/kernels/convolution.h"

#include <ATen/ops/add.h>
#include <ATen/ops/sum.h>

#include <array>

namespace tenon {
namespace {

// Whether the call goes to the table. A driver that has a compiler too also gets what would
// otherwise be left to the portable adapters, unless the padding of a transposed one spans a
// stride.
bool GoesToTable(const ConvolutionShape& window, const Tensor& input, const Integers& extra) {
  const auto within_stride = [&](int64_t n) { return n < std::ranges::min(window.stride); };
  return window.suits_table || (input.numel() > 0 && HasCompiler() &&
                                UseDriver().kernels.convolution_backward != nullptr &&
                                std::ranges::all_of(extra, within_stride));
}

// The ABI has no bias for a transposed convolution. Those operators are counted by themselves.
template <typename Body>
void ForTheBias(Body body) {
  const int64_t before = portable::ThreadLaunches();
  body();
  portable::ThreadLaunches() = before;
}

// It is the gradient of another's input. With a bias, 16 bits are widened, to be rounded only once.
std::optional<Tensor> Transposed(const ConvolutionShape& window, const Tensor& out, Tensor input,
                                 Tensor weight, const Tensor& bias) {
  Tensor sums = out;
  if (bias.defined() && at::isReducedFloatingType(out.scalar_type())) {
    sums = out.new_empty_strided(out.sizes(), out.strides(), out.options().dtype(at::kFloat));
    ForTheBias([&] {
      for (Tensor* each : {&input, &weight}) *each = each->to(at::kFloat);
    });
  }
  KernelCall call(input.device());
  const TenonTensor* result = call.Out(sums);
  TenonConvolution arguments = window.Describe(call, input, weight);
  arguments.out = arguments.in;
  // Only its shape matters, and it may not overlap the result.
  arguments.in = call.Reshaped(arguments.out, out.sizes(), Integers(out.dim()));
  arguments.grad_in = result;
  if (!call.Run(&TenonKernels::convolution_backward, arguments)) return {};
  if (!bias.defined()) return out;
  Tensor channels_last = out.movedim(1, -1);
  ForTheBias([&] { at::add_out(channels_last, sums.movedim(1, -1), bias); });
  return out;
}

bool TransposedBackward(const ConvolutionShape& window, const Three& grads, const Tensor& grad,
                        const Tensor& input, const Tensor& weight) {
  const auto& [of_input, of_weight, of_bias] = grads;
  KernelCall call(input.device());
  TenonConvolution forward = window.Describe(call, grad, weight), backward = forward;
  forward.out = call.Out(of_input);
  backward.grad_weight = call.Out(of_weight);
  backward.out = call.In(input);
  if ((of_input.defined() && !call.Run(&TenonKernels::convolution, forward)) ||
      (of_weight.defined() && !call.Run(&TenonKernels::convolution_backward, backward))) {
    return false;
  }
  Integers others = {0};
  for (int64_t dim = 2; dim < grad.dim(); ++dim) others.push_back(dim);
  if (Tensor sums = of_bias; sums.defined()) ForTheBias([&] { at::sum_out(sums, grad, others); });
  return true;
}

std::optional<Tensor> Convolution(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                  const Integers& stride, const Integers& padding,
                                  const Integers& dilation, bool transposed,
                                  const Integers& output_padding, int64_t groups) {
  ConvolutionShape window{stride, padding, dilation, groups};
  if (!window.Resolve(input, weight, transposed, output_padding) ||
      !GoesToTable(window, input, output_padding) ||
      !IsAbsentOr(bias, window.shape[1], input.scalar_type())) {
    return {};
  }
  const Tensor out = input.new_empty({0}).resize_(window.shape, window.format);
  if (transposed) return Transposed(window, out, input, weight, bias);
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
  if (!window.Resolve(input, weight, transposed, output_padding) ||
      !GoesToTable(window, input, output_padding) || !grad.defined() ||
      !IsAbsentOr(grad, window.shape, input.scalar_type())) {
    return {};
  }
  const Three grads(NewIf(wanted[0], input, window.format), NewIf(wanted[1], weight, window.format),
                    wanted[2] ? weight.new_empty({window.shape[1]}) : Tensor());
  if (transposed) {
    return TransposedBackward(window, grads, grad, input, weight) ? std::optional(grads)
                                                                  : std::nullopt;
  }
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
