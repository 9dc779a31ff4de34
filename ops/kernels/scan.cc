// Running sums.
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/cumsum_meta_dispatch.h>

#include "ops/kernels/common.h"

namespace tenon {
namespace {

bool RunningSum(const Tensor& self, int64_t dim, std::optional<ScalarType> dtype, Tensor out) {
  at::meta::cumsum_outf(self, dim, dtype, out);
  if (self.dim() == 0 || self.numel() == 0 || !IsIn(out.scalar_type(), kNumbers)) return false;
  const Tensor in = ConvertedFor(out, self);
  if (!in.defined() || !Writable(out) || !(Apart(out, in) || SameView(out, in))) return false;
  KernelCall call(out.device());
  return call.Run(
      &TenonKernels::scan,
      {.out = call.Out(out), .in = call.In(in), .dim = int32_t(at::maybe_wrap_dim(dim, in.dim()))});
}

const AdapterTable kScan(TENON_KERNEL(scan), {{"cumsum.out", Typed(RunningSum)}});

}  // namespace
}  // namespace tenon
