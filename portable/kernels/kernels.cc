#include "portable/kernels/kernels.h"

namespace tenon::portable {
namespace {

template <auto plan, typename Arguments>
TenonStatus Entry(TenonContext* /*context*/, const TenonLaunch* launch, const Arguments* args) {
  return Call::Run(*launch, [&](Call& call) { plan(call, *args); });
}

}  // namespace

const TenonKernels& Kernels() {
  static constexpr TenonKernels kKernels = {
      .size = sizeof(TenonKernels),
      .cast = Entry<Cast>,
      .fill = Entry<Fill>,
      .elementwise = Entry<Elementwise>,
      .reduce = Entry<ReduceKernel>,
      .scan = Entry<ScanKernel>,
      .matmul = Entry<Matmul>,
      .convolution = Entry<Convolution>,
      .convolution_backward = Entry<ConvolutionBackward>,
      .softmax = Entry<Softmax>,
      .softmax_backward = Entry<SoftmaxBackward>,
      .norm = Entry<Norm>,
      .norm_backward = Entry<NormBackward>,
      .attention = Entry<Attention>,
      .attention_backward = Entry<AttentionBackward>,
      .gather = Entry<Gather>,
      .scatter = Entry<ScatterKernel>,
      .loss = Entry<Loss>,
      .loss_backward = Entry<LossBackward>,
      .optimizer_step = Entry<OptimizerStep>,
      .unscale = Entry<Unscale>,
      .random = Entry<Random>,
  };
  return kKernels;
}

}  // namespace tenon::portable
