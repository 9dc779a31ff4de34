// Values of any dtype, held exactly, and converted by plain arithmetic that no driver shares.
#ifndef TENON_SDK_CONFORMANCE_NUMBERS_H_
#define TENON_SDK_CONFORMANCE_NUMBERS_H_

#include <complex>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "tenon/driver.h"

namespace tenon::conformance {

using Real = long double;
using Number = std::complex<Real>;
static_assert(std::numeric_limits<Real>::digits >= 64, "Real must hold any int64");

constexpr bool IsWhole(TenonDtype dtype) { return dtype <= TENON_INT64; }
constexpr bool IsFloat8(TenonDtype dtype) { return dtype >= TENON_FLOAT8_E4M3; }
constexpr bool IsComplex(TenonDtype dtype) { return dtype >= TENON_COMPLEX64 && !IsFloat8(dtype); }
constexpr bool IsFloating(TenonDtype dtype) { return !IsWhole(dtype) && !IsComplex(dtype); }
constexpr bool IsHalf(TenonDtype dtype) { return IsFloating(dtype) && dtype < TENON_FLOAT32; }
// The dtype that arithmetic on `dtype` is done in.
constexpr TenonDtype Widened(TenonDtype dtype) { return IsHalf(dtype) ? TENON_FLOAT32 : dtype; }

int64_t SizeOf(TenonDtype dtype);
const char* NameOf(TenonDtype dtype);
std::string Text(Number value);

// Floats round to nearest even, and integers wrap. Float8 rounds from float32, and E4M3 saturates.
void Store(Number value, TenonDtype dtype, char* bytes);
Number Load(const char* bytes, TenonDtype dtype);
Number Rounded(Number value, TenonDtype dtype);
std::vector<char> Encode(const std::vector<double>& values, TenonDtype dtype);
std::vector<double> Decode(const std::vector<char>& bytes, TenonDtype dtype);

// What a result may lose beyond its own rounding: `roundings` roundings in dtype `arithmetic`, of a
// number of its size or of 1. The default allows nothing.
struct Tolerance {
  TenonDtype arithmetic = TENON_FLOAT64;
  Real roundings = 0;
};
bool Matches(Number found, Number exact, TenonDtype dtype, Tolerance tolerance);

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_NUMBERS_H_
