// Strided tensors of any dtype, read and written through four compute types: int64_t, float,
// double and Complex. Kernels work on dense copies, so none of them knows about strides or dtypes.
#ifndef TENON_DRIVERS_SIM_KERNELS_SUPPORT_VIEW_H_
#define TENON_DRIVERS_SIM_KERNELS_SUPPORT_VIEW_H_

#include <complex>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "drivers/common/dtypes.h"
#include "tenon/driver.h"

namespace tenon::sim {

using Complex = std::complex<double>;

using drivers::ElementSize;
using drivers::IsFloating;

inline bool IsIntegral(TenonDtype dtype) { return dtype <= TENON_INT64; }
inline bool IsComplex(TenonDtype dtype) { return dtype >= TENON_COMPLEX64; }

// Calls body(T()), where T is the compute type that holds every value of `dtype`.
template <typename Body>
void WithComputeType(TenonDtype dtype, const Body& body) {
  if (IsIntegral(dtype)) return body(int64_t{});
  if (IsComplex(dtype)) return body(Complex{});
  if (dtype == TENON_FLOAT64) return body(double{});
  body(float{});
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

struct View {
  static View Dense(void* data, TenonDtype dtype, int64_t count) {
    return {static_cast<std::byte*>(data), dtype, {count}, {1}};
  }

  // False for an optional tensor that was left out, which has no elements.
  explicit operator bool() const { return dtype != 0; }
  int64_t count() const;
  View WithLast(int dim) const;

  // Calls visit(first, step in bytes, length) on the runs that make up `length` elements from
  // `begin`. Here and below, elements are numbered in row-major order.
  void Walk(int64_t begin, int64_t length,
            const std::function<void(std::byte*, int64_t, int64_t)>& visit) const;

  template <typename T>
  std::vector<T> Read(int64_t begin, int64_t length) const;
  template <typename T = double>
  std::vector<T> Read() const {
    return Read<T>(0, count());
  }
  // Does nothing to a tensor that was left out.
  template <typename T>
  void Write(const std::vector<T>& values, int64_t begin = 0) const;
  // The same, with no conversion.
  std::vector<std::byte> ReadBytes(int64_t begin, int64_t length) const;
  void WriteBytes(const std::vector<std::byte>& bytes, int64_t begin) const;

  std::byte* data = nullptr;
  TenonDtype dtype = 0;
  std::vector<int64_t> shape, strides;
};

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_KERNELS_SUPPORT_VIEW_H_
