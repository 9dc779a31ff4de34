// Convolution, on cuDNN.
#include <algorithm>
#include <numeric>

#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/cudnn.h"
#include "drivers/cuda/kernels/support/portable.h"

namespace tenon::cuda {
namespace {

// A vector of one value for each channel, with y's rank and the sizes `shape`.
Tensor ByChannel(const Tensor& vector, const Dims& shape) {
  Dims strides(shape.size());
  strides[1] = vector.strides[0];
  return vector.As(shape, strides);
}

bool Convolve(Call& call, const TenonConvolution& args, ConvolutionPass pass,
              const Tensor& bias = {}) {
  const int dims = pass.x.rank() - 2;
  pass.stride.assign(args.stride, args.stride + dims);
  pass.padding.assign(args.padding, args.padding + dims);
  pass.dilation.assign(args.dilation, args.dilation + dims);
  if (dims == 1) {  // cuDNN wants two.
    pass.stride.push_back(1);
    pass.padding.push_back(0);
    pass.dilation.push_back(1);
    for (Tensor* tensor : {&pass.x, &pass.w, &pass.y}) {
      tensor->shape.push_back(1);
      tensor->strides.push_back(1);
    }
  }
  Tensor& out = pass.result == pass.kY ? pass.y : pass.result == pass.kX ? pass.x : pass.w;
  Dims order(out.rank());
  std::iota(order.begin(), order.end(), 0);
  if (!pass.y.HasStrides(DenseStrides(pass.y.shape)) && pass.y.strides[1] == 1) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());  // Channels last.
  }
  // The bias is added afterwards, and the result must be rounded only once.
  pass.widened = bias && IsHalf(out.dtype);
  const TenonDtype dtype = pass.widened ? TENON_FLOAT32 : out.dtype;
  for (Tensor* tensor : {&pass.x, &pass.w, &pass.y}) {
    *tensor = tensor == &out ? call.DenseOutput(*tensor, dtype, order)
                             : call.DenseInput(*tensor, dtype, order);
  }
  if (!ConvolveOnDnn(call, pass)) return false;
  if (bias) AddTo(call, out, ByChannel(bias, out.shape));
  return true;
}

bool CanConvolve(const TenonConvolution& args) {
  const Tensor in = args.in, weight = args.weight;
  return Widened(in.dtype) == TENON_FLOAT32 && !IsComplex(in.dtype) && weight.dtype == in.dtype &&
         args.out->dtype == in.dtype && in.count() > 0 && weight.count() > 0;
}

}  // namespace

bool Convolution(Call& call, const TenonConvolution& args) {
  return CanConvolve(args) &&
         Convolve(call, args, {ConvolutionPass::kY, args.in, args.weight, args.out}, args.bias);
}

bool ConvolutionBackward(Call& call, const TenonConvolution& args) {
  if (!CanConvolve(args)) return false;
  if (args.grad_in != nullptr &&
      !Convolve(call, args, {ConvolutionPass::kX, args.grad_in, args.weight, args.out})) {
    return false;
  }
  if (args.grad_weight != nullptr &&
      !Convolve(call, args, {ConvolutionPass::kW, args.in, args.grad_weight, args.out})) {
    return false;
  }
  if (args.grad_bias != nullptr) {
    Dims shape(args.out->rank, 1);
    shape[1] = args.out->shape[1];
    Sum(call, ByChannel(args.grad_bias, shape), args.out);
  }
  return true;
}

}  // namespace tenon::cuda
