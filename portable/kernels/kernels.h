// The ABI's whole table of kernels, written on the general ones.
#ifndef TENON_PORTABLE_KERNELS_KERNELS_H_
#define TENON_PORTABLE_KERNELS_KERNELS_H_

#include "portable/runtime/call.h"

namespace tenon::portable {

// Its entries ignore their context. Call Start first.
const TenonKernels& Kernels();
// The same, for a driver to call. They throw nothing, and their launches count as that driver's.
const TenonKernels& LentKernels();

void Cast(Call& call, const TenonCast& args);
void Fill(Call& call, const TenonFill& args);
void Elementwise(Call& call, const TenonElementwise& args);
void ReduceKernel(Call& call, const TenonReduce& args);
void ScanKernel(Call& call, const TenonScan& args);
void Matmul(Call& call, const TenonMatmul& args);
void ScaledMatmul(Call& call, const TenonScaledMatmul& args);
void Convolution(Call& call, const TenonConvolution& args);
void ConvolutionBackward(Call& call, const TenonConvolution& args);
void Softmax(Call& call, const TenonSoftmax& args);
void SoftmaxBackward(Call& call, const TenonSoftmax& args);
void Norm(Call& call, const TenonNorm& args);
void NormBackward(Call& call, const TenonNorm& args);
void Attention(Call& call, const TenonAttention& args);
void AttentionBackward(Call& call, const TenonAttention& args);
void Gather(Call& call, const TenonIndex& args);
void ScatterKernel(Call& call, const TenonIndex& args);
void Loss(Call& call, const TenonLoss& args);
void LossBackward(Call& call, const TenonLoss& args);
void OptimizerStep(Call& call, const TenonOptimizerStep& args);
void Unscale(Call& call, const TenonUnscale& args);
void Random(Call& call, const TenonRandom& args);

// The gradient of a convolution's input, which is also a transposed convolution: it reads `out`,
// `weight` and a `bias` for the input's channels, and writes `grad_in`.
void TransposedConvolution(Call& call, const TenonConvolution& args);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_KERNELS_KERNELS_H_
