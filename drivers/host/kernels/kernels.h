// Level 2. A kernel is in the file of its name, with its backward pass. Each takes float32,
// bfloat16 and float16 at most, and declines what ATen's own does as fast.
#ifndef TENON_DRIVERS_HOST_KERNELS_KERNELS_H_
#define TENON_DRIVERS_HOST_KERNELS_KERNELS_H_

#include <cstdint>

#include "tenon/driver.h"

namespace tenon::host {

TenonStatus Matmul(TenonContext*, const TenonLaunch*, const TenonMatmul*);
TenonStatus Convolution(TenonContext*, const TenonLaunch*, const TenonConvolution*);
TenonStatus ConvolutionBackward(TenonContext*, const TenonLaunch*, const TenonConvolution*);
TenonStatus Norm(TenonContext*, const TenonLaunch*, const TenonNorm*);
TenonStatus NormBackward(TenonContext*, const TenonLaunch*, const TenonNorm*);
// These two read every field of their arguments, whatever `size` says.
TenonStatus Attention(TenonContext*, const TenonLaunch*, const TenonAttention*);
TenonStatus AttentionBackward(TenonContext*, const TenonLaunch*, const TenonAttention*);

// A named kernel.
inline constexpr char kMaxPoolSchema[] =
    "aten::max_pool2d_with_indices.out(Tensor self, int[2] kernel_size, int[2] stride=[], "
    "int[2] padding=0, int[2] dilation=1, bool ceil_mode=False, *, Tensor(a!) out, "
    "Tensor(b!) indices) -> (Tensor(a!), Tensor(b!))";
TenonStatus MaxPool(TenonContext*, const TenonLaunch*, const TenonArgument* const*, int32_t count);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_KERNELS_H_
