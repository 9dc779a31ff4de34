#include "drivers/host/kernels/support/convert.h"

#include <cstring>

#include "drivers/common/dtypes.h"
#include "drivers/host/kernels/support/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "drivers/host/kernels/support/convert.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::host::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <typename To, typename From>
void ConvertAs(void* to_bytes, const void* from_bytes, size_t count) {
  auto* to = static_cast<To*>(to_bytes);
  const auto* from = static_cast<const From*>(from_bytes);
  size_t i = 0;
  // Highway's emulation of float16 vectors loses infinities and NaN. Its scalars keep them.
  if constexpr (HWY_TARGET != HWY_SSE2 && HWY_TARGET != HWY_EMU128 && HWY_TARGET != HWY_SCALAR) {
    const hn::ScalableTag<float> wide;
    const hn::Rebind<To, decltype(wide)> to_tag;
    const hn::Rebind<From, decltype(wide)> from_tag;
    for (const size_t lanes = hn::Lanes(wide); i + lanes <= count; i += lanes) {
      if constexpr (sizeof(To) > sizeof(From)) {
        hn::StoreU(hn::PromoteTo(to_tag, hn::LoadU(from_tag, from + i)), to_tag, to + i);
      } else {
        hn::StoreU(hn::DemoteTo(to_tag, hn::LoadU(from_tag, from + i)), to_tag, to + i);
      }
    }
  }
  for (; i < count; ++i) to[i] = hwy::ConvertScalarTo<To>(from[i]);
}

void ConvertFloats(void* to, TenonDtype to_dtype, const void* from, TenonDtype from_dtype,
                   size_t count) {
  if (from_dtype == TENON_FLOAT16) return ConvertAs<float, hwy::float16_t>(to, from, count);
  if (from_dtype == TENON_BFLOAT16) return ConvertAs<float, hwy::bfloat16_t>(to, from, count);
  if (to_dtype == TENON_FLOAT16) return ConvertAs<hwy::float16_t, float>(to, from, count);
  ConvertAs<hwy::bfloat16_t, float>(to, from, count);
}

}  // namespace
}  // namespace tenon::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::host {

HWY_EXPORT(ConvertFloats);

void Convert(void* to, TenonDtype to_dtype, const void* from, TenonDtype from_dtype, size_t count) {
  if (to_dtype == from_dtype) {
    std::memcpy(to, from, count * drivers::ElementSize(to_dtype));
  } else {
    HWY_DYNAMIC_DISPATCH(ConvertFloats)(to, to_dtype, from, from_dtype, count);
  }
}

}  // namespace tenon::host
#endif
