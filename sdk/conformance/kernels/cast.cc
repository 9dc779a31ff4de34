// The cast kernel, between every pair of dtypes.
#include <cmath>

#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

// Each pair of dtypes in turn.
void Cast(TestCase& test) {
  const TenonDtype from = TENON_BOOL + test.number % 12, to = TENON_BOOL + test.number / 12 % 12;
  Values values = test.AnyValues(from);
  if (!IsWhole(from) && IsWhole(to) && to != TENON_BOOL) {
    values = test.Uniforms(to == TENON_UINT8 ? 0 : -120, 120);  // C defines nothing out of range.
  } else if (IsFloating(from)) {
    values = test.WithSpecials(
        values, 4,
        {NAN, INFINITY, -INFINITY, 1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 65520, 1e-7});
  }
  // To 16 bits, a driver may round through float32.
  if (IsHalf(to)) {
    if (from == TENON_INT32 || from == TENON_INT64) values = test.Integers(-70'000, 70'000);
    values = [exact = values](int64_t i) { return Rounded(exact(i), TENON_COMPLEX64); };
  }
  const Shape shape = test.AnyShape(0);
  const Tensor *in = test.In("in", shape, from, values), *out = test.Out("out", shape, to);
  if (from == to && from != TENON_BOOL) test.RandomizeBits(in);
  if (!test.Run(&TenonKernels::cast, {.out = out, .in = in})) return;
  if (from == to) return test.ExpectSameBits(out, in);
  test.Expect(out, [&](int64_t i) { return in->at(i); });
}

}  // namespace

Checks CastChecks() { return {KernelCheck("kernel.cast", 3 * 144, Cast)}; }

}  // namespace tenon::conformance
