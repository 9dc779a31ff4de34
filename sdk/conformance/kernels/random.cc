// The random kernel.
#include <cmath>
#include <numbers>

#include "sdk/conformance/kernels/philox.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

void Random(int32_t distribution, TestCase& test) {
  const bool coin = distribution == TENON_BERNOULLI;
  const TenonDtype dtype = coin ? test.Between(TENON_BOOL, TENON_FLOAT64) : test.AnyFloat();
  const Tensor* out = test.Out("out", test.AnyShape(0), dtype);
  using Pair = std::pair<double, double>;
  const Pair range = coin ? Pair{test.Pick({0.0, 0.1, 0.5, 0.9, 1.0}), 0}
                          : test.Pick<Pair>({{0, 1}, {-2, 2}, {1, 2}});
  const Real a = range.first, b = range.second;
  const uint64_t seed = test.Between(1, INT64_MAX) * uint64_t{3};
  const uint64_t offset = 4 * test.Pick<uint64_t>({0, 12345, 0x3'ffff'fffe});
  test.Note("a ", a, ", b ", b, ", seed ", seed, ", offset ", offset);
  if (!test.Run(&TenonKernels::random,
                {0, distribution, out, range.first, range.second, seed, offset})) {
    return;
  }
  const auto exact = [&](int64_t i) -> Number {
    const auto w = [&](uint32_t k) { return RandomWord(seed, offset + i, k); };
    const auto u = [&](uint32_t k) {
      return dtype == TENON_FLOAT64 ? (((w(k) << 32) + w(k + 2)) >> 11) * 0x1p-53L
                                    : (w(k) >> 8) * 0x1p-24L;
    };
    if (coin) return w(0) < a * 0x1p32L ? 1 : 0;
    if (distribution == TENON_NORMAL) {
      return a +
             b * std::sqrt(-2 * std::log1p(-u(0))) * std::cos(2 * std::numbers::pi_v<Real> * u(1));
    }
    const Number drawn = Rounded(Rounded(a + (b - a) * u(0), Widened(dtype)), dtype);
    return drawn == b ? a : drawn;
  };
  test.Expect(out, exact, {Widened(dtype), distribution == TENON_NORMAL ? 128.0L : 0});
}

}  // namespace

Checks RandomChecks() {
  return {
      KernelCheck("kernel.random.uniform", 80, std::bind_front(Random, TENON_UNIFORM)),
      KernelCheck("kernel.random.normal", 40, std::bind_front(Random, TENON_NORMAL)),
      KernelCheck("kernel.random.bernoulli", 60, std::bind_front(Random, TENON_BERNOULLI)),
  };
}

}  // namespace tenon::conformance
