#include <cmath>
#include <numbers>

#include "drivers/common/philox.h"
#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {
namespace {

template <typename T>
T Draw(const TenonRandom& random, uint64_t position) {
  const auto word = [&](uint32_t k) -> uint64_t {
    return drivers::RandomWord(random.seed, position, k);
  };
  const auto unit = [&](uint32_t k) -> T {
    if (sizeof(T) == sizeof(float)) return (word(k) >> 8) * 0x1p-24;
    return ((word(k) << 32 | word(k + 2)) >> 11) * 0x1p-53;
  };
  const T a = random.a, b = random.b;
  if (random.distribution == TENON_BERNOULLI) return word(0) < random.a * 0x1p32 ? 1 : 0;
  if (random.distribution == TENON_UNIFORM) return a + (b - a) * unit(0);
  return a +
         b * std::sqrt(-2 * std::log(1 - unit(0))) * std::cos(2 * std::numbers::pi_v<T> * unit(1));
}

}  // namespace

TenonStatus Random(TenonContext* context, const TenonLaunch* launch, const TenonRandom* args) {
  Kernel kernel(context, launch);
  const View out = kernel.Out(args->out);
  Require(args->offset % 4 == 0, "A random offset must be a multiple of 4.");
  if (args->distribution != TENON_BERNOULLI && !IsFloating(out.dtype)) return TENON_DECLINED;
  return kernel.Run([out, random = *args] {
    const auto rounded = [&](double value) {
      return ReadAs<double>(out.dtype, View::Dense(&value, TENON_FLOAT64, 1), 0, 1)[0];
    };
    ForEachChunk(out.count(), [&](int64_t begin, int64_t length) {
      std::vector<double> values(length);
      for (int64_t i = 0; i < length; ++i) {
        const uint64_t position = random.offset + begin + i;
        values[i] = out.dtype == TENON_FLOAT64 ? Draw<double>(random, position)
                                               : Draw<float>(random, position);
      }
      if (random.distribution == TENON_UNIFORM) {
        values =
            ReadAs<double>(out.dtype, View::Dense(values.data(), TENON_FLOAT64, length), 0, length);
        std::ranges::replace(values, rounded(random.b), random.a);
      }
      out.Write(values, begin);
    });
  });
}

}  // namespace tenon::sim
