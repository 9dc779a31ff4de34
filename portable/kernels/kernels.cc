#include "portable/kernels/kernels.h"

#include "drivers/common/error.h"
#include "portable/runtime/library.h"

namespace tenon::portable {
namespace {

template <bool lent, auto plan, typename Arguments>
TenonStatus Entry(TenonContext* /*context*/, const TenonLaunch* launch, const Arguments* args) {
  const auto run = [&] { return Call::Run(*launch, [&](Call& call) { plan(call, *args); }); };
  if (!lent) return run();
  const int64_t before = ThreadLaunches();
  const TenonStatus status = drivers::Guarded(TheHost().core, run);
  ThreadLaunches() = before;
  return status;
}

template <bool lent>
constexpr TenonKernels kKernels = {
    .size = sizeof(TenonKernels),
    .cast = Entry<lent, Cast>,
    .fill = Entry<lent, Fill>,
    .elementwise = Entry<lent, Elementwise>,
    .reduce = Entry<lent, ReduceKernel>,
    .scan = Entry<lent, ScanKernel>,
    .matmul = Entry<lent, Matmul>,
    .convolution = Entry<lent, Convolution>,
    .convolution_backward = Entry<lent, ConvolutionBackward>,
    .softmax = Entry<lent, Softmax>,
    .softmax_backward = Entry<lent, SoftmaxBackward>,
    .norm = Entry<lent, Norm>,
    .norm_backward = Entry<lent, NormBackward>,
    .attention = Entry<lent, Attention>,
    .attention_backward = Entry<lent, AttentionBackward>,
    .gather = Entry<lent, Gather>,
    .scatter = Entry<lent, ScatterKernel>,
    .loss = Entry<lent, Loss>,
    .loss_backward = Entry<lent, LossBackward>,
    .optimizer_step = Entry<lent, OptimizerStep>,
    .unscale = Entry<lent, Unscale>,
    .random = Entry<lent, Random>,
    .scaled_matmul = Entry<lent, ScaledMatmul>,
};

}  // namespace

const TenonKernels& Kernels() { return kKernels<false>; }

const TenonKernels& LentKernels() { return kKernels<true>; }

}  // namespace tenon::portable
