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

// Each number of an 8-bit float in turn, to every dtype.
void FromFloat8(TestCase& test) {
  NeedMinor(test, 1);
  const TenonDtype from = TENON_FLOAT8_E4M3 + test.number % 2;
  const TenonDtype to = TENON_BOOL + test.number / 2 % TENON_FLOAT8_E5M2;
  const Tensor* in = test.In("in", {16, 16}, from, [&](int64_t i) {
    const char code = static_cast<char>(i);
    const Number value = Load(&code, from);
    const bool defined =
        !IsWhole(to) || to == TENON_BOOL || (value.real() >= 0 && value.real() < 128);
    return defined ? value : 1;
  });
  const Tensor* out = test.Out("out", {16, 16}, to);
  if (from == to) test.RandomizeBits(in);
  if (!test.Run(&TenonKernels::cast, {.out = out, .in = in})) return;
  if (from == to) return test.ExpectSameBits(out, in);
  test.Expect(out, [&](int64_t i) { return in->at(i); });
}

// Every tie between two of its numbers, from below the least to above the greatest, and the floats
// on either side.
void ToFloat8(TestCase& test) {
  NeedMinor(test, 1);
  const TenonDtype to = TENON_FLOAT8_E4M3 + test.number % 2;
  const TenonDtype from = TENON_BOOL + test.number / 2 % TENON_COMPLEX128;
  const Values ties = [&](int64_t i) {
    const Real size = (16 + i / 3 % 16) * (1 + (i % 3 - 1) * 0x1p-23L);
    return std::ldexp(test.OneIn(2) ? size : -size, static_cast<int>(i / 48) - 24);
  };
  const Values values =
      IsWhole(from) ? ties
                    : test.WithSpecials(ties, 40, {NAN, INFINITY, -INFINITY, 0, 3e38, 1e-40});
  const Tensor *in = test.In("in", {40, 48}, from, values), *out = test.Out("out", {40, 48}, to);
  if (!test.Run(&TenonKernels::cast, {.out = out, .in = in})) return;
  test.Expect(out, [&](int64_t i) { return in->at(i); });
}

}  // namespace

Checks CastChecks() {
  return {KernelCheck("kernel.cast", 3 * 144, Cast),
          KernelCheck("kernel.cast.from_float8", 2 * 28, FromFloat8),
          KernelCheck("kernel.cast.to_float8", 2 * 24, ToFloat8)};
}

}  // namespace tenon::conformance
