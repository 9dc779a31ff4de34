// The CUDA driver: the CUDA runtime, cuBLASLt, cuDNN and NCCL behind the driver ABI.
#include "drivers/cuda/kernels/kernels.h"

namespace tenon::cuda {
namespace {

template <auto kernel, typename Arguments>
TenonStatus Run(TenonContext* context, const TenonLaunch* launch, const Arguments* arguments) {
  return drivers::Guarded(context->core, [&]() -> TenonStatus {
    Call call(*context, *launch);
    if (!kernel(call, *arguments)) return TENON_DECLINED;
    call.Deliver();
    return TENON_OK;
  });
}

const TenonKernels kKernels = {
    .size = sizeof(TenonKernels),
    .cast = Run<Cast>,
    .fill = Run<Fill>,
    .elementwise = Run<Elementwise>,
    .reduce = Run<Reduce>,
    .scan = Run<Scan>,
    .matmul = Run<Matmul>,
    .convolution = Run<Convolution>,
    .convolution_backward = Run<ConvolutionBackward>,
    .softmax = Run<Softmax>,
    .softmax_backward = Run<SoftmaxBackward>,
    .norm = Run<Norm>,
    .norm_backward = Run<NormBackward>,
    .attention = Run<Attention>,
    .attention_backward = Run<AttentionBackward>,
    .gather = Run<Gather>,
    .scatter = Run<Scatter>,
    .loss = Run<Loss>,
    .loss_backward = Run<LossBackward>,
    .optimizer_step = Run<OptimizerStep>,
    .unscale = Run<Unscale>,
    .random = Run<Random>,
};

}  // namespace
}  // namespace tenon::cuda

const TenonDriver* tenon_driver() {
  using namespace tenon::cuda;
  static constexpr TenonDriver kDriver = {
      sizeof(TenonDriver), TENON_ABI_MAJOR, TENON_ABI_MINOR, "cuda", "1.0",
      &kRuntime,           &kKernels,       &kCollectives};
  return &kDriver;
}
