// Level 2: what NVIDIA's libraries or CUDA's own features do faster than a portable kernel can.
#ifndef TENON_DRIVERS_CUDA_KERNELS_KERNELS_H_
#define TENON_DRIVERS_CUDA_KERNELS_KERNELS_H_

#include "drivers/cuda/kernels/support/call.h"
#include "tenon/driver.h"

namespace tenon::cuda {

// Each is in the file of its name, with its backward pass, and returns false to decline, before it
// has touched anything. The portable kernel then takes the call.
bool Matmul(Call& call, const TenonMatmul& args);
bool ScaledMatmul(Call& call, const TenonScaledMatmul& args);
bool Convolution(Call& call, const TenonConvolution& args);
bool ConvolutionBackward(Call& call, const TenonConvolution& args);
bool Attention(Call& call, const TenonAttention& args);
bool AttentionBackward(Call& call, const TenonAttention& args);
bool Scatter(Call& call, const TenonIndex& args);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_KERNELS_H_
