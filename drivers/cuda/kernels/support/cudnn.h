// cuDNN. Each function returns false, with its results untouched, if cuDNN has no engine for the
// call or was left out of the build. Tensors are 16-byte aligned.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_CUDNN_H_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_CUDNN_H_

#include <vector>

#include "drivers/cuda/kernels/support/call.h"

namespace tenon::cuda {

// y = x * w, over two or three dimensions. The three are dense, in one order.
struct ConvolutionPass {
  enum Result { kY, kX, kW };  // For kX and kW: the gradient, from y's.

  Result result;
  Tensor x, w, y;
  std::vector<int64_t> stride, padding, dilation;
  bool widened = false;  // They are float32 copies of 16-bit values, which TF32 holds exactly.
};
bool ConvolveOnDnn(Call& call, const ConvolutionPass& pass);

// As TenonAttention, in 16 bits and with no mask. With `grad_out` it is the backward pass.
struct AttentionPass {
  Tensor query, key, value, out;
  Tensor logsumexp;  // Dense, [B,H,L,1].
  Tensor grad_out, grad_query, grad_key, grad_value;
  float scale;
  bool causal;
};
bool AttendOnDnn(Call& call, const AttentionPass& pass);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_CUDNN_H_
