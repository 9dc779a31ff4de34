// Random fills, from the counters that the ABI specifies.
#include "drivers/common/philox.h"
#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/grid.cuh"
#include "drivers/cuda/kernels/support/layout.cuh"

namespace tenon::cuda {
namespace {

constexpr int kWordsPerCounter = 4;

// A thread draws the elements that share a counter.
template <typename T>
struct Draw {
  using Words = std::array<uint32_t, kWordsPerCounter>;

  TENON_INLINE Words WordsOf(uint64_t counter, uint32_t k) const {
    return drivers::Philox({uint32_t(counter), uint32_t(counter >> 32), k, 0},
                           {uint32_t(seed), uint32_t(seed >> 32)});
  }

  TENON_INLINE std::array<T, kWordsPerCounter> Units(uint64_t counter, uint32_t k) const {
    const Words high = WordsOf(counter, k), low = sizeof(T) == 8 ? WordsOf(counter, k + 2) : high;
    std::array<T, kWordsPerCounter> units;
    TENON_UNROLL for (int i = 0; i < kWordsPerCounter; ++i) {
      units[i] = sizeof(T) == 8 ? T((uint64_t{high[i]} << 32 | low[i]) >> 11) * T(0x1p-53)
                                : T(high[i] >> 8) * T(0x1p-24);
    }
    return units;
  }

  TENON_INLINE T Rounded(T value) const {
    if (out.dtype == TENON_FLOAT16) return float(__half(float(value)));
    return out.dtype == TENON_BFLOAT16 ? float(__nv_bfloat16(float(value))) : value;
  }

  TENON_INLINE void operator()(int64_t number) const {
    const uint64_t counter = first_counter + number;
    std::array<T, kWordsPerCounter> values;
    if (distribution == TENON_BERNOULLI) {
      const Words words = WordsOf(counter, 0);
      TENON_UNROLL for (int i = 0; i < kWordsPerCounter; ++i) values[i] = words[i] < threshold;
    } else if (distribution == TENON_UNIFORM) {
      values = Units(counter, 0);
      TENON_UNROLL for (int i = 0; i < kWordsPerCounter; ++i) {
        values[i] = a + (b - a) * values[i];
        if (Rounded(values[i]) == Rounded(b)) values[i] = a;
      }
    } else {
      constexpr T kTurn = 6.28318530717958647693;
      const auto radii = Units(counter, 0), angles = Units(counter, 1);
      TENON_UNROLL for (int i = 0; i < kWordsPerCounter; ++i) {
        values[i] = a + b * std::sqrt(-2 * std::log(1 - radii[i])) * std::cos(kTurn * angles[i]);
      }
    }
    TENON_UNROLL for (int i = 0; i < kWordsPerCounter; ++i) {
      const int64_t element = number * kWordsPerCounter + i;
      if (element < count) out.Put(layout.Find(element)[0], values[i]);
    }
  }

  Layout<1> layout;
  StridedSpan out;
  int64_t count;
  int distribution;
  T a, b;
  uint64_t threshold, seed, first_counter;
};

template <typename T>
void DrawIn(Call& call, const Tensor& out, const TenonRandom& args) {
  // A whole word is below a real number exactly if it is below that number's ceiling.
  const double chance = args.distribution == TENON_BERNOULLI ? std::clamp(args.a, 0.0, 1.0) : 0;
  ForEach(call, DivideUp(out.count(), kWordsPerCounter),
          Draw<T>{Layout<1>::Of(out.shape, {&out.strides}, Order::kRowMajor), StridedSpan::Of(out),
                  out.count(), args.distribution, T(args.a), T(args.b),
                  static_cast<uint64_t>(std::ceil(chance * 0x1p32)), args.seed,
                  args.offset / kWordsPerCounter});
}

}  // namespace

bool Random(Call& call, const TenonRandom& args) {
  const Tensor out = args.out;
  const bool real = args.distribution == TENON_UNIFORM || args.distribution == TENON_NORMAL;
  if (real ? !IsFloating(out.dtype)
           : args.distribution != TENON_BERNOULLI || IsComplex(out.dtype)) {
    return false;
  }
  TENON_IN_FLOATING(out.dtype, DrawIn, call, out, args);
  return true;
}

}  // namespace tenon::cuda
