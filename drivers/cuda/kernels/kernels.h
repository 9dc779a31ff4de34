// Level 2, and the pieces that its kernels share.
#ifndef TENON_DRIVERS_CUDA_KERNELS_KERNELS_H_
#define TENON_DRIVERS_CUDA_KERNELS_KERNELS_H_

#include <cstdint>

#include "drivers/cuda/kernels/support/call.h"
#include "tenon/driver.h"

namespace tenon::cuda {

// The ABI's kernels. Each is in the file of its name, with its backward pass, and returns false to
// decline, before it has touched anything.
bool Cast(Call& call, const TenonCast& args);
bool Fill(Call& call, const TenonFill& args);
bool Elementwise(Call& call, const TenonElementwise& args);
bool Reduce(Call& call, const TenonReduce& args);
bool Scan(Call& call, const TenonScan& args);
bool Matmul(Call& call, const TenonMatmul& args);
bool Convolution(Call& call, const TenonConvolution& args);
bool ConvolutionBackward(Call& call, const TenonConvolution& args);
bool Softmax(Call& call, const TenonSoftmax& args);
bool SoftmaxBackward(Call& call, const TenonSoftmax& args);
bool Norm(Call& call, const TenonNorm& args);
bool NormBackward(Call& call, const TenonNorm& args);
bool Attention(Call& call, const TenonAttention& args);
bool AttentionBackward(Call& call, const TenonAttention& args);
bool Gather(Call& call, const TenonIndex& args);
bool Scatter(Call& call, const TenonIndex& args);
bool Loss(Call& call, const TenonLoss& args);
bool LossBackward(Call& call, const TenonLoss& args);
bool OptimizerStep(Call& call, const TenonOptimizerStep& args);
bool Unscale(Call& call, const TenonUnscale& args);
bool Random(Call& call, const TenonRandom& args);

// Between equal dtypes, keeping the bits.
void CopyBits(Call& call, const Tensor& out, const Tensor& in);
// Between equal dtypes, or any two real ones.
void Copy(Call& call, const Tensor& out, const Tensor& in);
// These take real dtypes.
void FillWith(Call& call, const Tensor& out, int64_t value);
void AddTo(Call& call, const Tensor& out, const Tensor& term);
void DivideBy(Call& call, const Tensor& out, double divisor);
// `out` has in's rank, with size 1 where it is summed.
void Sum(Call& call, const Tensor& out, const Tensor& in);

// As TenonMatmul, for real dtypes.
struct Gemm {
  Tensor out, a, b, bias;
  double alpha = 1, beta = 0;
};
void RunGemm(Call& call, Gemm gemm);
// For what cuBLASLt does not take.
void NaiveGemm(Call& call, const Gemm& gemm);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_KERNELS_H_
