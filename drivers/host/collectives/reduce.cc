#include "drivers/host/collectives/reduce.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "drivers/common/dtypes.h"
#include "drivers/host/kernels/support/convert.h"
#include "drivers/host/kernels/support/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "drivers/host/collectives/reduce.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::host::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// out[i] = function(tag, a[i], b[i])
template <typename T, typename Function>
HWY_INLINE void Map(T* out, const T* a, const T* b, size_t count, Function function) {
  const hn::ScalableTag<T> full;
  const hn::CappedTag<T, 1> one;
  size_t i = 0;
  for (const size_t lanes = hn::Lanes(full); i + lanes <= count; i += lanes) {
    hn::StoreU(function(full, hn::LoadU(full, a + i), hn::LoadU(full, b + i)), full, out + i);
  }
  for (; i < count; ++i) {
    hn::StoreU(function(one, hn::LoadU(one, a + i), hn::LoadU(one, b + i)), one, out + i);
  }
}

template <typename V>
HWY_INLINE V NanOr(V a, V b, V otherwise) {
  if constexpr (hwy::IsFloat<hn::TFromV<V>>()) {
    return hn::IfThenElse(hn::IsNaN(a), a, hn::IfThenElse(hn::IsNaN(b), b, otherwise));
  } else {
    return otherwise;
  }
}

template <typename T>
void Combine(T* out, const T* a, const T* b, size_t n, int32_t reduction) {
  switch (reduction) {
    case TENON_PRODUCT:
      return Map(out, a, b, n, [](auto, auto x, auto y) HWY_ATTR { return hn::Mul(x, y); });
    case TENON_MIN:
      return Map(out, a, b, n,
                 [](auto, auto x, auto y) HWY_ATTR { return NanOr(x, y, hn::Min(x, y)); });
    case TENON_MAX:
      return Map(out, a, b, n,
                 [](auto, auto x, auto y) HWY_ATTR { return NanOr(x, y, hn::Max(x, y)); });
    case TENON_BAND:
      return Map(out, a, b, n, [](auto, auto x, auto y) HWY_ATTR { return hn::And(x, y); });
    case TENON_BOR:
      return Map(out, a, b, n, [](auto, auto x, auto y) HWY_ATTR { return hn::Or(x, y); });
    case TENON_BXOR:
      return Map(out, a, b, n, [](auto, auto x, auto y) HWY_ATTR { return hn::Xor(x, y); });
    default:
      return Map(out, a, b, n, [](auto, auto x, auto y) HWY_ATTR { return hn::Add(x, y); });
  }
}

// T is the type of the arithmetic. Blocks stay in the first-level cache between the passes.
template <typename T>
void ReduceAs(char* out, std::span<const Contribution> inputs, size_t count, TenonDtype dtype,
              int32_t reduction) {
  constexpr size_t kBlock = 4096 / sizeof(T);
  alignas(64) T total[kBlock];
  alignas(64) T term[kBlock];
  const bool narrows = drivers::IsHalf(dtype);
  for (size_t begin = 0; begin < count; begin += kBlock) {
    const size_t n = std::min(kBlock, count - begin);
    T* const result = narrows ? total : reinterpret_cast<T*>(out) + begin;
    const T* so_far = nullptr;
    for (const Contribution& input : inputs) {
      const T* values =
          reinterpret_cast<const T*>(input.values + begin * drivers::ElementSize(input.dtype));
      T* const spare = so_far == nullptr ? total : term;
      if constexpr (hwy::IsFloat<T>()) {
        if (drivers::IsHalf(input.dtype)) {
          Convert(spare, TENON_FLOAT32, values, input.dtype, n);
          values = spare;
        }
        if (reduction == TENON_PREMUL_SUM) {
          const T factor = input.premultiplier;
          Map(spare, values, values, n, [factor](auto tag, auto x, auto) HWY_ATTR {
            return hn::Mul(x, hn::Set(tag, factor));
          });
          values = spare;
        }
      }
      if (so_far != nullptr) {
        // `out` may be a later input, so only the last pass writes it.
        T* const target = &input == &inputs.back() ? result : total;
        Combine(target, so_far, values, n, reduction);
        values = target;
      }
      so_far = values;
    }
    if (so_far != result) std::memcpy(result, so_far, n * sizeof(T));
    if constexpr (hwy::IsFloat<T>()) {
      const T ranks = inputs.size();
      if (reduction == TENON_AVG && std::has_single_bit(inputs.size())) {
        // The same bits as a division, which is slower than the memory.
        Map(result, result, result, n, [share = 1 / ranks](auto tag, auto x, auto) HWY_ATTR {
          return hn::Mul(x, hn::Set(tag, share));
        });
      } else if (reduction == TENON_AVG) {
        Map(result, result, result, n,
            [ranks](auto tag, auto x, auto) HWY_ATTR { return hn::Div(x, hn::Set(tag, ranks)); });
      }
    }
    if (narrows) Convert(out + begin * drivers::ElementSize(dtype), dtype, total, TENON_FLOAT32, n);
  }
}

void ReduceAny(char* out, std::span<const Contribution> inputs, size_t count, TenonDtype dtype,
               int32_t reduction) {
  const auto reduce = dtype == TENON_UINT8     ? &ReduceAs<uint8_t>
                      : dtype == TENON_INT8    ? &ReduceAs<int8_t>
                      : dtype == TENON_INT16   ? &ReduceAs<int16_t>
                      : dtype == TENON_INT32   ? &ReduceAs<int32_t>
                      : dtype == TENON_INT64   ? &ReduceAs<int64_t>
                      : dtype == TENON_FLOAT64 ? &ReduceAs<double>
                                               : &ReduceAs<float>;
  reduce(out, inputs, count, dtype, reduction);
}

}  // namespace
}  // namespace tenon::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::host {

HWY_EXPORT(ReduceAny);

bool CanReduce(TenonDtype dtype, int32_t reduction) {
  const bool floating = drivers::IsFloating(dtype);
  const bool integral = dtype >= TENON_UINT8 && dtype <= TENON_INT64;
  if (reduction == TENON_AVG || reduction == TENON_PREMUL_SUM) return floating;
  if (reduction >= TENON_BAND && reduction <= TENON_BXOR) return integral;
  return reduction >= TENON_SUM && reduction <= TENON_MAX && (floating || integral);
}

void Reduce(char* out, std::span<const Contribution> inputs, size_t count, TenonDtype dtype,
            int32_t reduction) {
#if HWY_ARCH_X86_64
  // A thread that flushes subnormals to zero would get other bits than its peers.
  constexpr unsigned kDefaultMode = 0x1f80, kStatusFlags = 0x3f;
  const unsigned mode = _mm_getcsr();
  const bool unusual = (mode & ~kStatusFlags) != kDefaultMode;
  if (unusual) _mm_setcsr(kDefaultMode);
#endif
  HWY_DYNAMIC_DISPATCH(ReduceAny)(out, inputs, count, dtype, reduction);
#if HWY_ARCH_X86_64
  if (unusual) _mm_setcsr(mode);
#endif
}

}  // namespace tenon::host
#endif
