// Level 2. Each kernel checks its arguments, and queues a closure over copies of their descriptors.
// Most read their inputs into dense vectors of double, compute, and write the results back.
#ifndef TENON_DRIVERS_SIM_KERNELS_KERNELS_H_
#define TENON_DRIVERS_SIM_KERNELS_KERNELS_H_

#include <algorithm>
#include <utility>
#include <vector>

#include "drivers/sim/kernels/support/view.h"
#include "drivers/sim/runtime/context.h"

namespace tenon::sim {

using Shape = std::vector<int64_t>;

class Kernel : public Job {
 public:
  using Job::Job;

  // A null tensor gives a View that is false. With a shape, the tensor must have it.
  View In(const TenonTensor* tensor);
  View In(const TenonTensor* tensor, const Shape& shape);
  View Out(const TenonTensor* tensor);
  View Out(const TenonTensor* tensor, const Shape& shape);
  // The scalar, repeated to fill `shape`.
  View Constant(const TenonScalar* scalar, const Shape& shape);
  View Operand(const TenonOperand* operand, const Shape& shape);

  TenonStatus Run(std::function<void()> body);

 private:
  std::vector<std::shared_ptr<TenonScalar>> constants_;
};

// Calls body(begin, length) on pieces of a tensor, so that a huge one needs no huge copy.
inline void InPieces(int64_t count, const std::function<void(int64_t, int64_t)>& body) {
  constexpr int64_t kPiece = 4096;
  for (int64_t begin = 0; begin < count; begin += kPiece) {
    body(begin, std::min(kPiece, count - begin));
  }
}

// pointwise.cc
TenonStatus Cast(TenonContext*, const TenonLaunch*, const TenonCast*);
TenonStatus Fill(TenonContext*, const TenonLaunch*, const TenonFill*);
TenonStatus Elementwise(TenonContext*, const TenonLaunch*, const TenonElementwise*);
TenonStatus Random(TenonContext*, const TenonLaunch*, const TenonRandom*);
// rows.cc
TenonStatus Reduce(TenonContext*, const TenonLaunch*, const TenonReduce*);
TenonStatus Scan(TenonContext*, const TenonLaunch*, const TenonScan*);
TenonStatus Softmax(TenonContext*, const TenonLaunch*, const TenonSoftmax*);
TenonStatus SoftmaxBackward(TenonContext*, const TenonLaunch*, const TenonSoftmax*);
TenonStatus Norm(TenonContext*, const TenonLaunch*, const TenonNorm*);
TenonStatus NormBackward(TenonContext*, const TenonLaunch*, const TenonNorm*);
// products.cc
TenonStatus Matmul(TenonContext*, const TenonLaunch*, const TenonMatmul*);
TenonStatus Convolution(TenonContext*, const TenonLaunch*, const TenonConvolution*);
TenonStatus ConvolutionBackward(TenonContext*, const TenonLaunch*, const TenonConvolution*);
TenonStatus Attention(TenonContext*, const TenonLaunch*, const TenonAttention*);
TenonStatus AttentionBackward(TenonContext*, const TenonLaunch*, const TenonAttention*);
// indexing.cc
TenonStatus Gather(TenonContext*, const TenonLaunch*, const TenonIndex*);
TenonStatus Scatter(TenonContext*, const TenonLaunch*, const TenonIndex*);
TenonStatus Loss(TenonContext*, const TenonLaunch*, const TenonLoss*);
TenonStatus LossBackward(TenonContext*, const TenonLaunch*, const TenonLoss*);
// optimizers.cc
TenonStatus OptimizerStep(TenonContext*, const TenonLaunch*, const TenonOptimizerStep*);
TenonStatus Unscale(TenonContext*, const TenonLaunch*, const TenonUnscale*);
// named.cc
extern const TenonNamedKernel* const kNamedKernels[];

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_KERNELS_KERNELS_H_
