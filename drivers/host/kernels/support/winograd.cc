#include "drivers/host/kernels/support/winograd.h"

#include "drivers/host/kernels/support/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "drivers/host/kernels/support/winograd.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::host::HWY_NAMESPACE {
namespace {

// The compiler's vectors, since Highway's cannot be the elements of an array on every target.
using Vector = float __attribute__((vector_size(8 * sizeof(float))));
using Unaligned = float __attribute__((vector_size(sizeof(Vector)), aligned(4), may_alias));

// Each transform in one dimension.
HWY_INLINE void Input(Vector (&y)[4], const Vector (&x)[4]) {
  y[0] = x[0] - x[2];
  y[1] = x[1] + x[2];
  y[2] = x[2] - x[1];
  y[3] = x[3] - x[1];
}

HWY_INLINE void Weight(Vector (&y)[4], const Vector (&x)[3]) {
  y[0] = x[0];
  y[1] = (x[0] + x[2] + x[1]) * 0.5F;
  y[2] = (x[0] + x[2] - x[1]) * 0.5F;
  y[3] = x[2];
}

HWY_INLINE void Result(Vector (&y)[2], const Vector (&x)[4]) {
  y[0] = x[1] + x[2] + x[0];
  y[1] = x[1] - x[2] + x[3];
}

HWY_INLINE void GradResult(Vector (&y)[4], const Vector (&x)[2]) {
  y[0] = x[0];
  y[1] = x[0] + x[1];
  y[2] = x[0] - x[1];
  y[3] = x[1];
}

HWY_INLINE void GradWeight(Vector (&y)[3], const Vector (&x)[4]) {
  y[0] = (x[1] + x[2]) * 0.5F + x[0];
  y[1] = (x[1] - x[2]) * 0.5F;
  y[2] = (x[1] + x[2]) * 0.5F + x[3];
}

// Along the rows, and then along the columns.
template <int in, int out, void (*line)(Vector (&)[out], const Vector (&)[in])>
void Square(float* const* to, const float* const* from, int64_t channels) {
  for (int64_t channel = 0; channel < channels; channel += 8) {
    Vector rows[in][out], x[in], y[out];
#pragma GCC unroll 4
    for (int i = 0; i < in; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < in; ++j)
        x[j] = *reinterpret_cast<const Unaligned*>(from[i * in + j] + channel);
      line(rows[i], x);
    }
#pragma GCC unroll 4
    for (int j = 0; j < out; ++j) {
#pragma GCC unroll 4
      for (int i = 0; i < in; ++i) x[i] = rows[i][j];
      line(y, x);
#pragma GCC unroll 4
      for (int i = 0; i < out; ++i) *reinterpret_cast<Unaligned*>(to[i * out + j] + channel) = y[i];
    }
  }
}

Winograd Table() {
  return {Square<4, 4, Input>, Square<3, 4, Weight>, Square<4, 2, Result>, Square<2, 4, GradResult>,
          Square<4, 3, GradWeight>};
}

}  // namespace
}  // namespace tenon::host::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tenon::host {

HWY_EXPORT(Table);

const Winograd& WinogradTransforms() {
  static const Winograd table = HWY_DYNAMIC_DISPATCH(Table)();
  return table;
}

}  // namespace tenon::host
#endif
