// Autocast for the tenon device, with CUDA's cast policy as ATen lists it.
//
// This file is slow to compile, so it includes no header of ours.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

namespace tenon {
namespace {

// ATen's lists name its types without their namespace, and which ones depends on the version.
using namespace at;

// Its gradient does not fit in float16, and the sigmoid before it has already been rounded.
Tensor RefuseBinaryCrossEntropy(const Tensor& /*self*/, const Tensor& /*target*/,
                                const std::optional<Tensor>& /*weight*/, int64_t /*reduction*/) {
  TORCH_CHECK(false,
              "binary_cross_entropy and BCELoss are unsafe to autocast. Drop the sigmoid before "
              "them, and use binary_cross_entropy_with_logits or BCEWithLogitsLoss.");
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

#define TENON_LOWER(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define TENON_FLOAT32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define TENON_FLOAT32_RESULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define TENON_WIDEST(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  AT_FORALL_LOWER_PRECISION_FP(TENON_LOWER)
  AT_FORALL_FP32(TENON_FLOAT32)
  AT_FORALL_FP32_SET_OPT_DTYPE(TENON_FLOAT32_RESULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  AT_FORALL_PROMOTE(TENON_WIDEST)
#if __has_include(<ATen/ops/linalg_matrix_sqrth.h>)
  TENON_FLOAT32(linalg_matrix_sqrth)  // CUDA registers it apart from the lists.
#endif
  m.impl("binary_cross_entropy", TORCH_FN(RefuseBinaryCrossEntropy));
}

}  // namespace
}  // namespace tenon
