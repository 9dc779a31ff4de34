// The four types that kernels compute in: int64_t, float, double and Complex.
#ifndef TENON_DRIVERS_SIM_KERNELS_SUPPORT_ARITHMETIC_H_
#define TENON_DRIVERS_SIM_KERNELS_SUPPORT_ARITHMETIC_H_

#include <cmath>
#include <complex>
#include <cstdint>
#include <type_traits>

#include "drivers/common/dtypes.h"
#include "tenon/driver.h"

namespace tenon::sim {

using Complex = std::complex<double>;

using drivers::ElementSize;
using drivers::IsComplex;
using drivers::IsFloating;

inline bool IsIntegral(TenonDtype dtype) { return dtype <= TENON_INT64; }

// Calls body(T()), where T is the compute type that holds every value of `dtype`.
template <typename Body>
void WithComputeType(TenonDtype dtype, const Body& body) {
  if (IsIntegral(dtype)) return body(int64_t{});
  if (IsComplex(dtype)) return body(Complex{});
  if (dtype == TENON_FLOAT64) return body(double{});
  body(float{});
}

// Sums are kept in double, so that their order does not matter.
template <typename Body>
void WithSumType(TenonDtype dtype, const Body& body) {
  if (IsIntegral(dtype)) return body(int64_t{});
  IsComplex(dtype) ? body(Complex{}) : body(double{});
}

// Arithmetic in any compute type: integers wrap around, and NaN wins.
template <typename T>
T Add(T x, T y) {
  if constexpr (std::is_integral_v<T>) return static_cast<uint64_t>(x) + y;
  return x + y;
}
template <typename T>
T Multiply(T x, T y) {
  if constexpr (std::is_integral_v<T>) return static_cast<uint64_t>(x) * y;
  return x * y;
}
template <typename T>
T Maximum(T x, T y) {
  return x < y || std::isnan(y) ? y : x;
}
template <typename T>
T Minimum(T x, T y) {
  return y < x || std::isnan(y) ? y : x;
}

// to += scale * from
template <typename T>
void AddScaled(T* to, T scale, const T* from, int64_t length) {
#pragma omp simd
  for (int64_t i = 0; i < length; ++i) to[i] = Add(to[i], Multiply(scale, from[i]));
}

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_KERNELS_SUPPORT_ARITHMETIC_H_
