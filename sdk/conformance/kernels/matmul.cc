// The matmul kernel.
#include <array>

#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

// With small integers every sum is exact in float32, so a result must be the true one rounded once,
// bit for bit. Fractions show a driver that multiplies in less than the dtype's precision.
void Matmul(TestCase& test, std::array<int64_t, 4> sizes, TenonDtype dtype) {
  const int64_t batch = sizes[0], m = sizes[1], n = sizes[2], k = sizes[3];
  const TenonDtype out_dtype = test.Pick({dtype, dtype, Widened(dtype)});
  const bool fractions = k < 40 && test.OneIn(4);
  const Values values = fractions ? test.Uniforms(-1, 1) : test.Integers(-15, 15);
  const double alpha = test.Pick({1.0, 1.0, -0.5, 0.0}), beta = test.Pick({1.0, 0.0, 2.0});
  test.Note("alpha ", alpha, ", beta ", beta);
  // TF32 holds the integers. The flag for convolutions permits nothing here.
  if (test.session.tables.abi_minor >= 1 && test.number % 3 == 0) {
    test.Permit(fractions && dtype == TENON_FLOAT32 ? TENON_LAUNCH_TF32_CONVOLUTION
                                                    : TENON_LAUNCH_TF32_MATMUL);
  }
  const Tensor* a = test.In("a", {batch, m, k}, dtype, values);
  const Tensor* b = test.In("b", {batch, k, n}, dtype, values);
  const bool biased = m * n < 1'000'000 && !test.OneIn(3), in_place = biased && test.OneIn(2);
  const Values added = biased && beta != 0 ? values : nullptr;
  const Tensor* out = test.Out("out", {batch, m, n}, out_dtype, in_place ? added : nullptr);
  const Tensor* bias = in_place ? out
                       : biased ? test.In("bias", {batch, m, n}, out_dtype, added)
                                : nullptr;
  if (!test.Run(&TenonKernels::matmul, {0, out, a, b, bias, alpha, beta})) return;
  const auto exact = [&](int64_t i) {
    const int64_t row = i / n * k, column = i / (m * n) * k * n + i % n;
    Real sum = 0;
    for (int64_t j = 0; j < k; ++j) sum += a->real(row + j) * b->real(column + j * n);
    return alpha * sum + (added ? beta * bias->real(i) : 0);
  };
  test.Expect(out, exact, {Widened(dtype), fractions ? 64.0L : 0});
}

void SmallMatmul(TestCase& test) {
  const auto size = [&] { return test.Pick({1, 1, 2, 7, 16, 33}); };
  Matmul(test, {test.Pick({1, 1, 2, 3}), size(), size(), size()}, test.AnyFloat());
}

// Integers wrap around, and come with no factors.
void WholeOrComplexMatmul(TestCase& test) {
  const TenonDtype dtype = test.OneIn(3) ? test.Between(TENON_COMPLEX64, TENON_COMPLEX128)
                                         : test.Between(TENON_UINT8, TENON_INT64);
  const int64_t m = test.Between(1, 9), n = test.Between(1, 9), k = test.Between(1, 9);
  const Values values = [&, part = test.Integers(-15, 15)](int64_t i) {
    return Number(part(i).real(), IsComplex(dtype) ? part(i).real() : 0);
  };
  const Tensor* a = test.In("a", {1, m, k}, dtype, values);
  const Tensor* b = test.In("b", {1, k, n}, dtype, values);
  const Tensor* bias = test.OneIn(2) ? test.In("bias", {1, m, n}, dtype, values) : nullptr;
  const Tensor* out = test.Out("out", {1, m, n}, dtype);
  if (!test.Run(&TenonKernels::matmul, {0, out, a, b, bias, 1, bias ? 1.0 : 0.0})) return;
  test.Expect(out, [&](int64_t i) {
    Number sum = bias ? bias->at(i) : 0;
    for (int64_t j = 0; j < k; ++j) sum += a->at(i / n * k + j) * b->at(j * n + i % n);
    return sum;
  });
}

void BatchedMatmul(TestCase& test) {
  const auto size = [&] { return test.Pick({1, 2, 5, 9}); };
  Matmul(test, {65, size(), size(), size()}, test.AnyFloat());
}

// Long enough in each dimension to cross a blocked implementation's tiles.
void LargeMatmul(TestCase& test) {
  if (test.number == 0) return Matmul(test, {1, 2049, 2050, 1}, TENON_BFLOAT16);
  constexpr std::array<int64_t, 4> kSizes[] = {{2, 70, 45, 530}, {1, 300, 470, 3}, {1, 1, 300, 700},
                                               {1, 700, 1, 300}, {2, 4100, 3, 5},  {1, 3, 4097, 5},
                                               {1, 64, 128, 256}};
  Matmul(test, kSizes[test.number % std::size(kSizes)], TENON_FLOAT16 + test.number % 3);
}

}  // namespace

Checks MatmulChecks() {
  return {
      KernelCheck("kernel.matmul.small", 1000, SmallMatmul),
      KernelCheck("kernel.matmul.whole_and_complex", 60, WholeOrComplexMatmul),
      KernelCheck("kernel.matmul.batched", 300, BatchedMatmul),
      KernelCheck("kernel.matmul.large", 43, LargeMatmul),
  };
}

}  // namespace tenon::conformance
