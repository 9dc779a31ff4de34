// Level 2. Each kernel checks its arguments, and queues a closure over copies of their descriptors.
// Most read their inputs into dense vectors of double, compute, and write the results back.
// A kernel is in the file of its name, with its backward pass.
#ifndef TENON_DRIVERS_SIM_KERNELS_KERNELS_H_
#define TENON_DRIVERS_SIM_KERNELS_KERNELS_H_

#include "tenon/driver.h"

namespace tenon::sim {

TenonStatus Cast(TenonContext*, const TenonLaunch*, const TenonCast*);
TenonStatus Fill(TenonContext*, const TenonLaunch*, const TenonFill*);
TenonStatus Elementwise(TenonContext*, const TenonLaunch*, const TenonElementwise*);
TenonStatus Reduce(TenonContext*, const TenonLaunch*, const TenonReduce*);
TenonStatus Scan(TenonContext*, const TenonLaunch*, const TenonScan*);
TenonStatus Matmul(TenonContext*, const TenonLaunch*, const TenonMatmul*);
TenonStatus Convolution(TenonContext*, const TenonLaunch*, const TenonConvolution*);
TenonStatus ConvolutionBackward(TenonContext*, const TenonLaunch*, const TenonConvolution*);
TenonStatus Softmax(TenonContext*, const TenonLaunch*, const TenonSoftmax*);
TenonStatus SoftmaxBackward(TenonContext*, const TenonLaunch*, const TenonSoftmax*);
TenonStatus Norm(TenonContext*, const TenonLaunch*, const TenonNorm*);
TenonStatus NormBackward(TenonContext*, const TenonLaunch*, const TenonNorm*);
TenonStatus Attention(TenonContext*, const TenonLaunch*, const TenonAttention*);
TenonStatus AttentionBackward(TenonContext*, const TenonLaunch*, const TenonAttention*);
TenonStatus Gather(TenonContext*, const TenonLaunch*, const TenonIndex*);
TenonStatus Scatter(TenonContext*, const TenonLaunch*, const TenonIndex*);
TenonStatus Loss(TenonContext*, const TenonLaunch*, const TenonLoss*);
TenonStatus LossBackward(TenonContext*, const TenonLaunch*, const TenonLoss*);
TenonStatus OptimizerStep(TenonContext*, const TenonLaunch*, const TenonOptimizerStep*);
TenonStatus Unscale(TenonContext*, const TenonLaunch*, const TenonUnscale*);
TenonStatus Random(TenonContext*, const TenonLaunch*, const TenonRandom*);
TenonStatus ScaledMatmul(TenonContext*, const TenonLaunch*, const TenonScaledMatmul*);

// For the support extension, about either of attention's kernels.
TenonStatus TakesAttention(TenonContext*, const TenonLaunch*, const TenonAttention*);

// Named kernels, one of each kind. Their arguments come in the order of the schema.
inline constexpr char kLeakyReluSchema[] =
    "aten::leaky_relu.out(Tensor self, Scalar negative_slope, *, Tensor(a!) out) -> Tensor(a!)";
TenonStatus LeakyRelu(TenonContext*, const TenonLaunch*, const TenonArgument* const*, int32_t);
inline constexpr char kSwigluSchema[] = "swiglu(Tensor gate, Tensor up, Tensor(a!) out) -> ()";
TenonStatus Swiglu(TenonContext*, const TenonLaunch*, const TenonArgument* const*, int32_t);

// Fails `count` calls of that kind, from the `nth` next on, and writes how many there have been.
inline constexpr char kInjectFaultSchema[] =
    "_inject_fault(str kind, int nth, int count, Tensor(a!) calls) -> ()";
TenonStatus InjectFault(TenonContext* context, const TenonLaunch* launch,
                        const TenonArgument* const* arguments, int32_t count);

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_KERNELS_KERNELS_H_
