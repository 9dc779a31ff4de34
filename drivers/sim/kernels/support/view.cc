#include "drivers/sim/kernels/support/view.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "drivers/sim/runtime/error.h"

namespace tenon::sim {
namespace {

enum class Bool : uint8_t {};
enum class BFloat16 : uint16_t {};

// What is too large gets the code `top`, and the codes above that are NaN.
template <int fraction_bits, int top>
struct Float8 {
  static constexpr int kBias = (1 << (6 - fraction_bits)) - 1, kOne = 1 << fraction_bits;

  static Float8 Of(float value) {
    const int sign = std::signbit(value) ? 0x80 : 0;
    if (std::isnan(value)) return {static_cast<uint8_t>(sign | 0x7f)};
    const float size = std::min(std::abs(value), 1e6F);
    const int exponent = std::max(std::ilogb(size), 1 - kBias);
    const auto steps = static_cast<int>(std::lrint(std::ldexp(size, fraction_bits - exponent)));
    return {static_cast<uint8_t>(sign | std::min(top, (exponent + kBias - 1) * kOne + steps))};
  }

  float Widened() const {
    const int size = code & 0x7f, exponent = std::max(size / kOne, 1);
    const float sign = code < 0x80 ? 1 : -1;
    if (size > top) return std::copysign(NAN, sign);
    if (size == top && top % kOne == 0) return sign * INFINITY;
    return sign * std::ldexp(static_cast<float>(size - (exponent - 1) * kOne),
                             exponent - kBias - fraction_bits);
  }

  uint8_t code;
};

// Calls body(S()), where S is how an element of `dtype` is stored.
template <typename Body>
void WithStorageType(TenonDtype dtype, const Body& body) {
  // clang-format off
  switch (dtype) {
    case TENON_BOOL: return body(Bool{});
    case TENON_UINT8: return body(uint8_t{});
    case TENON_INT8: return body(int8_t{});
    case TENON_INT16: return body(int16_t{});
    case TENON_INT32: return body(int32_t{});
    case TENON_INT64: return body(int64_t{});
    case TENON_FLOAT16: return body(_Float16{});
    case TENON_BFLOAT16: return body(BFloat16{});
    case TENON_FLOAT32: return body(float{});
    case TENON_FLOAT64: return body(double{});
    case TENON_COMPLEX64: return body(std::complex<float>{});
    case TENON_COMPLEX128: return body(Complex{});
    case TENON_FLOAT8_E4M3: return body(Float8<3, 0x7e>{});
    case TENON_FLOAT8_E5M2: return body(Float8<2, 0x7c>{});
    default: throw Error(TENON_INVALID, "There is no dtype ", dtype, ".");
  }
  // clang-format on
}

template <typename T>
constexpr bool kIsComplex = requires(T value) { value.imag(); };
template <typename T>
constexpr bool kIsFloat8 = requires(T value) { value.Widened(); };

template <typename To, typename From>
To Convert(From value) {
  if constexpr (std::is_same_v<From, Bool>) {
    return Convert<To>(value != Bool{} ? 1 : 0);
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    return Convert<To>(std::bit_cast<float>(static_cast<uint32_t>(value) << 16));
  } else if constexpr (std::is_same_v<From, _Float16>) {
    return Convert<To>(static_cast<float>(value));
  } else if constexpr (kIsFloat8<From>) {
    return Convert<To>(value.Widened());
  } else if constexpr (std::is_same_v<To, Bool>) {
    return static_cast<Bool>(value != From{});
  } else if constexpr (kIsComplex<From> && !kIsComplex<To>) {
    return Convert<To>(value.real());
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    if (std::isnan(value)) return BFloat16{0x7fc0};
    const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
    return static_cast<BFloat16>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  } else if constexpr (kIsFloat8<To>) {
    return To::Of(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, _Float16>) {
    return static_cast<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, uint8_t>) {
    return static_cast<int64_t>(value);  // A negative float wraps, as an integer would.
  } else {
    return static_cast<To>(value);
  }
}

void CopyRun(std::byte* to, int64_t to_step, const std::byte* from, int64_t from_step, int64_t run,
             int64_t size) {
  if (to_step == size && from_step == size) size *= std::exchange(run, 1);
  for (int64_t i = 0; i < run; ++i) std::memcpy(to + i * to_step, from + i * from_step, size);
}

}  // namespace

View View::WithLast(int dim) const {
  if (!*this) return {};
  Require(0 <= dim && dim < rank(), "There is no dimension ", dim, ".");
  return {MovedLast(dim)};
}

void View::Walk(int64_t begin, int64_t length,
                const std::function<void(std::byte*, int64_t, int64_t)>& visit) const {
  if (length == 0) return;
  // A run is as many trailing dimensions as lie evenly spaced.
  int64_t outer = rank(), run = 1, step = 1;
  for (; outer > 0 && (run == 1 || shape[outer - 1] == 1 || strides[outer - 1] == run * step);
       --outer) {
    if (run == 1) step = strides[outer - 1];
    run *= shape[outer - 1];
  }
  const int64_t size = ElementSize(dtype);
  for (int64_t at = begin, taken = 0; at < begin + length; at += taken) {
    int64_t element = at % run * step;
    for (int64_t dim = outer - 1, rest = at / run; dim >= 0; rest /= shape[dim--]) {
      element += rest % shape[dim] * strides[dim];
    }
    taken = std::min(run - at % run, begin + length - at);
    visit(reinterpret_cast<std::byte*>(data) + element * size, step * size, taken);
  }
}

template <typename T>
std::vector<T> View::Read(int64_t begin, int64_t length) const {
  std::vector<T> values(length);
  T* next = values.data();
  Walk(begin, length, [&](const std::byte* first, int64_t step, int64_t run) {
    WithStorageType(dtype, [=](auto element) {
      for (int64_t i = 0; i < run; ++i) {
        std::memcpy(&element, first + i * step, sizeof(element));
        next[i] = Convert<T>(element);
      }
    });
    next += run;
  });
  return values;
}

template <typename T>
void View::Write(const std::vector<T>& values, int64_t begin) const {
  if (!*this) return;
  Require(begin + std::ssize(values) <= count(), "A result's shape does not fit its inputs.");
  const T* next = values.data();
  Walk(begin, std::ssize(values), [&](std::byte* first, int64_t step, int64_t run) {
    WithStorageType(dtype, [=](auto element) {
      for (int64_t i = 0; i < run; ++i) {
        element = Convert<decltype(element)>(next[i]);
        std::memcpy(first + i * step, &element, sizeof(element));
      }
    });
    next += run;
  });
}

std::vector<std::byte> View::ReadBytes(int64_t begin, int64_t length) const {
  const int64_t size = ElementSize(dtype);
  std::vector<std::byte> bytes(length * size);
  std::byte* next = bytes.data();
  Walk(begin, length, [&](const std::byte* first, int64_t step, int64_t run) {
    CopyRun(next, size, first, step, run, size);
    next += run * size;
  });
  return bytes;
}

void View::WriteBytes(const std::vector<std::byte>& bytes, int64_t begin) const {
  const int64_t size = ElementSize(dtype);
  const std::byte* next = bytes.data();
  Walk(begin, std::ssize(bytes) / size, [&](std::byte* first, int64_t step, int64_t run) {
    CopyRun(first, step, next, size, run, size);
    next += run * size;
  });
}

template std::vector<int64_t> View::Read(int64_t, int64_t) const;
template std::vector<float> View::Read(int64_t, int64_t) const;
template std::vector<double> View::Read(int64_t, int64_t) const;
template std::vector<Complex> View::Read(int64_t, int64_t) const;
template void View::Write(const std::vector<int64_t>&, int64_t) const;
template void View::Write(const std::vector<float>&, int64_t) const;
template void View::Write(const std::vector<double>&, int64_t) const;
template void View::Write(const std::vector<Complex>&, int64_t) const;

}  // namespace tenon::sim
