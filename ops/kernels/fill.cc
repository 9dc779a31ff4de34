// fill_, zero_ and arange.
#include <cmath>

#include "ops/kernels/common.h"

namespace tenon {
namespace {

bool FillWithScalar(const Tensor& self, const Scalar& value) {
  return Fits(value, self.scalar_type()) && Fill(self, value);
}

bool FillWithTensor(const Tensor& self, const Tensor& value) {
  if (value.dim() != 0 || !Writable(self, {value})) return false;
  if (value.is_cpu()) return value.dtype() == self.dtype() && Fill(self, value.item());
  self.copy_(value);
  return true;
}

// The ABI has no uint64, in which attention keeps its random state.
bool Zero(const Tensor& self) {
  return Fill(self.dtype() == at::kUInt64 ? self.view(at::kLong) : self, 0);
}

bool Range(const Scalar& start, const Scalar& end, const Scalar& step, const Tensor& out) {
  const bool integral = IsIn(out.scalar_type(), kIntegers);
  for (const Scalar& bound : {start, end, step}) {
    // Within 2^52, doubles give the same count as integers do.
    const bool plain =
        bound.isIntegral(/*includeBool=*/false) || (!integral && bound.isFloatingPoint());
    if (!plain || !(std::abs(bound.toDouble()) < 0x1p52)) return false;
  }
  const double count = std::ceil((end.toDouble() - start.toDouble()) / step.toDouble());
  if (!IsIn(out.scalar_type(), kOrdered) || !(count > 0 && count < 0x1p52)) return false;
  if (out.numel() == 0) out.resize_({static_cast<int64_t>(count)});
  return out.numel() == count && Fill(out, start, step);
}

const AdapterTable kFill(TENON_KERNEL(fill), {
                                                 {"fill_.Scalar", Typed(FillWithScalar)},
                                                 {"fill_.Tensor", Typed(FillWithTensor)},
                                                 {"zero_", Typed(Zero)},
                                                 {"arange.start_out", Typed(Range)},
                                             });

}  // namespace
}  // namespace tenon
