#include "drivers/host/kernels/support/vector_math.h"

#include <cmath>
#include <limits>
#include <numbers>

#include "drivers/host/kernels/support/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "drivers/host/kernels/support/vector_math.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::host::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;
constexpr Tag kTag;

HWY_INLINE Vector All(float value) { return hn::Set(kTag, value); }

// One vector's worth of a row. The last may be partial, and reads zeros past the row's end.
template <bool whole>
struct Lanes {
  size_t at, count;

  HWY_INLINE Vector Load(const float* x) const {
    return whole ? hn::LoadU(kTag, x + at) : hn::LoadN(kTag, x + at, count);
  }
  HWY_INLINE Vector LoadOr(const float* x, float absent) const {
    return x != nullptr ? Load(x) : All(absent);
  }
  HWY_INLINE void Store(float* x, Vector value) const {
    whole ? hn::StoreU(value, kTag, x + at) : hn::StoreN(value, kTag, x + at, count);
  }
  HWY_INLINE Vector Keep(Vector value, float past_end) const {
    return whole ? value : hn::IfThenElse(hn::FirstN(kTag, count), value, All(past_end));
  }
};

template <typename Body>
HWY_INLINE void ForEach(size_t n, const Body& body) {
  const size_t lanes = hn::Lanes(kTag);
  size_t at = 0;
  for (; at + lanes <= n; at += lanes) body(Lanes<true>{at, lanes});
  if (at < n) body(Lanes<false>{at, n - at});
}

// Partial sums of short runs are added in float64, so that the error does not grow with the row.
template <typename Term>
HWY_INLINE float Sum(size_t n, const Term& term) {
  constexpr size_t kRun = 1024;
  double total = 0;
  for (size_t start = 0; start < n; start += kRun) {
    Vector sum = hn::Zero(kTag);
    ForEach(HWY_MIN(kRun, n - start), [&](auto lanes) HWY_ATTR {
      lanes.at += start;
      sum = hn::Add(sum, lanes.Keep(term(lanes), 0));
    });
    total += hn::ReduceSum(kTag, sum);
  }
  return static_cast<float>(total);
}

float Max(const float* x, size_t n) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  Vector max = All(kLowest);
  ForEach(n, [&](auto lanes) HWY_ATTR { max = hn::Max(max, lanes.Keep(lanes.Load(x), kLowest)); });
  return hn::ReduceMax(kTag, max);
}

float Dot(const float* x, const float* y, size_t n) {
  return Sum(n, [&](auto lanes) HWY_ATTR { return hn::Mul(lanes.Load(x), lanes.Load(y)); });
}

void Scale(float* x, size_t n, float factor) {
  ForEach(n, [&](auto lanes) HWY_ATTR { lanes.Store(x, hn::Mul(lanes.Load(x), All(factor))); });
}

void Add(float* x, const float* y, size_t n) {
  ForEach(n, [&](auto lanes) HWY_ATTR { lanes.Store(x, hn::Add(lanes.Load(x), lanes.Load(y))); });
}

void Drop(float* x, const uint8_t* kept, size_t n, float factor) {
  const hn::Rebind<uint8_t, Tag> bytes;
  ForEach(n, [&](auto lanes) HWY_ATTR {
    const auto flags = hn::LoadN(bytes, kept + lanes.at, lanes.count);
    const Vector ones = hn::ConvertTo(kTag, hn::PromoteTo(hn::RebindToSigned<Tag>(), flags));
    lanes.Store(x, hn::Mul(lanes.Load(x), hn::Mul(ones, All(factor))));
  });
}

// Within two units in the last place. Unlike Highway's, it keeps NaN, which loss scaling must see,
// and it gives 0 for a result that would be subnormal and slow the product that it goes into.
HWY_INLINE Vector Exp(Vector x) {
  constexpr float kSmallest = -87, kLargest = 88.37F;
  // Adding this rounds to an integer, whose low bits are then the exponent field of that power
  // of 2.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Vector rounded = hn::MulAdd(x, All(std::numbers::log2e_v<float>), All(kRounder));
  const Vector twos = hn::Sub(rounded, All(kRounder));
  // The first part of ln 2 is short enough for its product to be exact.
  constexpr float kHigh = 0x1.62ep-1F, kLow = std::numbers::ln2 - kHigh;
  const Vector rest = hn::NegMulAdd(twos, All(kLow), hn::NegMulAdd(twos, All(kHigh), x));
  Vector series = All(1.0F / 5040);
#pragma GCC unroll 7
  for (const float factorial : {720.0F, 120.0F, 24.0F, 6.0F, 2.0F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, All(1 / factorial));
  }
  const auto power = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Tag>(), rounded));
  const Vector result = hn::Mul(series, hn::BitCast(kTag, power));
  return hn::IfThenElse(hn::Gt(x, All(kLargest)), hn::Inf(kTag),
                        hn::IfThenZeroElse(hn::Lt(x, All(kSmallest)), result));
}

float Exponentiate(float* x, size_t n, float shift) {
  return Sum(n, [&](auto lanes) HWY_ATTR {
    const Vector result = Exp(hn::Sub(lanes.Load(x), All(shift)));
    lanes.Store(x, result);
    return result;
  });
}

void SoftmaxBackward(float* grad, const float* probability, size_t n, float mean_grad,
                     float factor) {
  ForEach(n, [&](auto lanes) HWY_ATTR {
    const Vector excess = hn::Sub(lanes.Load(grad), All(mean_grad));
    lanes.Store(grad, hn::Mul(hn::Mul(lanes.Load(probability), excess), All(factor)));
  });
}

Moments Norm(float* out, const float* x, const float* weight, const float* bias, size_t n,
             bool centred, float epsilon) {
  const auto count = static_cast<float>(n);
  // Summing offsets keeps the mean's rounding error, which rstd magnifies, small beside the spread.
  const auto offset = [&](auto lanes) HWY_ATTR { return hn::Sub(lanes.Load(x), All(x[0])); };
  const float mean = centred ? x[0] + Sum(n, offset) / count : 0;
  const float squares = Sum(n, [&](auto lanes) HWY_ATTR {
    const Vector deviation = hn::Sub(lanes.Load(x), All(mean));
    return hn::Mul(deviation, deviation);
  });
  const float rstd = 1 / std::sqrt(squares / count + epsilon);
  ForEach(n, [&](auto lanes) HWY_ATTR {
    const Vector unit = hn::Mul(hn::Sub(lanes.Load(x), All(mean)), All(rstd));
    lanes.Store(out, hn::MulAdd(unit, lanes.LoadOr(weight, 1), lanes.LoadOr(bias, -0.0F)));
  });
  return {mean, rstd};
}

void NormBackward(float* grad_x, float* grad_weight, const float* grad, const float* x,
                  const float* weight, size_t n, bool centred, Moments moments) {
  const auto unit = [&](auto lanes) HWY_ATTR {
    return hn::Mul(hn::Sub(lanes.Load(x), All(moments.mean)), All(moments.rstd));
  };
  const auto grad_unit = [&](auto lanes) HWY_ATTR {
    return hn::Mul(lanes.Load(grad), lanes.LoadOr(weight, 1));
  };
  if (grad_weight != nullptr) {
    ForEach(n, [&](auto lanes) HWY_ATTR {
      lanes.Store(grad_weight, hn::MulAdd(lanes.Load(grad), unit(lanes), lanes.Load(grad_weight)));
    });
  }
  if (grad_x == nullptr) return;
  const auto count = static_cast<float>(n);
  const float mean = centred ? Sum(n, grad_unit) / count : 0;
  const float along =
      Sum(n, [&](auto lanes) HWY_ATTR { return hn::Mul(grad_unit(lanes), unit(lanes)); }) / count;
  ForEach(n, [&](auto lanes) HWY_ATTR {
    const Vector across =
        hn::NegMulAdd(unit(lanes), All(along), hn::Sub(grad_unit(lanes), All(mean)));
    lanes.Store(grad_x, hn::Mul(across, All(moments.rstd)));
  });
}

void KeepLarger(float* best, int32_t* where, size_t n, const float* x, int32_t first,
                int32_t step) {
  const hn::RebindToSigned<Tag> ints;
  const auto last = hn::Set(ints, first + static_cast<int32_t>(n - 1) * step);
  const auto ramp = hn::Mul(hn::Iota(ints, 0), hn::Set(ints, step));
  ForEach(n, [&](auto lanes) HWY_ATTR {
    const int32_t start = first + static_cast<int32_t>(lanes.at) * step;
    const auto places = hn::Min(hn::Add(ramp, hn::Set(ints, start)), last);
    const Vector value = hn::GatherIndex(kTag, x, places), old = lanes.Load(best);
    const auto old_places = hn::LoadN(ints, where + lanes.at, lanes.count);
    const auto wins = hn::Or(hn::Or(hn::Gt(value, old), hn::IsNaN(value)),
                             hn::RebindMask(kTag, hn::IsNegative(old_places)));
    lanes.Store(best, hn::IfThenElse(wins, value, old));
    hn::StoreN(hn::IfThenElse(hn::RebindMask(ints, wins), places, old_places), ints,
               where + lanes.at, lanes.count);
  });
}

VectorMath Table() {
  return {Max,  Dot,          Scale,     Add, Drop, Exponentiate, SoftmaxBackward,
          Norm, NormBackward, KeepLarger};
}

}  // namespace
}  // namespace tenon::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::host {

HWY_EXPORT(Table);

const VectorMath& Simd() {
  static const VectorMath table = HWY_DYNAMIC_DISPATCH(Table)();
  return table;
}

}  // namespace tenon::host
#endif
