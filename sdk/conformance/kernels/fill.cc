// The fill kernel: constants and ramps.
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

void Fill(TestCase& test) {
  const TenonDtype dtype = test.AnyDtype();
  const bool ramp = dtype != TENON_BOOL && test.OneIn(2);
  const Number start = ramp ? test.Between(0, 9) : Rounded(test.AnyValues(dtype)(0), dtype);
  const Real step = !ramp            ? 0
                    : IsWhole(dtype) ? Rounded(test.Between(-3, 3), dtype).real()
                                     : test.Between(-9, 9) / 10.0;
  const Tensor* out = test.Out("out", test.AnyShape(0), dtype);
  const TenonFill call = {.out = out,
                          .start = test.Scalar(start, dtype),
                          .step = ramp ? test.Scalar(step, dtype) : nullptr};
  if (!test.Run(&TenonKernels::fill, call)) return;
  const Tolerance tolerance = {IsHalf(dtype) ? TENON_FLOAT32 : TENON_FLOAT64,
                               ramp && !IsWhole(dtype) ? 32.0L : 0};
  test.Expect(out, [&](int64_t i) { return start + i * step; }, tolerance);
}

}  // namespace

Checks FillChecks() { return {KernelCheck("kernel.fill", 120, Fill)}; }

}  // namespace tenon::conformance
