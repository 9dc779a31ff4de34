#include "sdk/conformance/numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>

namespace tenon::conformance {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Format {
  const char* name;
  int bytes, fraction_bits, bias;
};

const Format& FormatOf(TenonDtype dtype) {
  static constexpr Format kFormats[] = {
      {"bool", 1},
      {"uint8", 1},
      {"int8", 1},
      {"int16", 2},
      {"int32", 4},
      {"int64", 8},
      {"float16", 2, 10, 15},
      {"bfloat16", 2, 7, 127},
      {"float32", 4, 23, 127},
      {"float64", 8, 52, 1023},
      {"complex64", 8, 23, 127},
      {"complex128", 16, 52, 1023},
      {"float8_e4m3", 1, 3, 7},
      {"float8_e5m2", 1, 2, 15},
  };
  return kFormats[dtype - TENON_BOOL];
}

// The code of what is too large: infinity, or where there is none the largest number. Those above
// it are NaN.
int TopOf(TenonDtype dtype) {
  const Format& format = FormatOf(dtype);
  return dtype == TENON_FLOAT8_E4M3 ? 0x7e : (2 * format.bias + 1) << format.fraction_bits;
}

// These two are for floats of 8 or 16 bits.
uint16_t EncodeNarrow(double value, TenonDtype dtype) {
  const auto& [name, bytes, bits, bias] = FormatOf(dtype);
  const int64_t minus = 1 << (8 * bytes - 1), sign = std::signbit(value) ? minus : 0;
  if (std::isnan(value)) return minus - 1;
  if (std::isinf(value)) return sign | TopOf(dtype);
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  const int64_t steps = std::llrint(std::ldexp(std::abs(value), bits - exponent));
  return sign | std::min<int64_t>(TopOf(dtype), (int64_t{exponent + bias - 1} << bits) + steps);
}

double DecodeNarrow(uint16_t code, TenonDtype dtype) {
  const auto& [name, bytes, bits, bias] = FormatOf(dtype);
  const int size = code % (1 << (8 * bytes - 1));
  const int exponent = size >> bits, fraction = size & ((1 << bits) - 1);
  const double sign = size == code ? 1 : -1;
  if (size > TopOf(dtype)) return NAN;
  if (size == TopOf(dtype) && fraction == 0) return sign * INFINITY;
  if (exponent == 0) return sign * std::ldexp(fraction, 1 - bias - bits);
  return sign * std::ldexp(fraction + (1 << bits), exponent - bias - bits);
}

template <typename T>
T Read(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

// The largest relative error of one rounding.
Real Roundoff(TenonDtype dtype) { return std::ldexp(1.0, -FormatOf(dtype).fraction_bits - 1); }

bool Same(Real a, Real b) { return a == b || (std::isnan(a) && std::isnan(b)); }

}  // namespace

int64_t SizeOf(TenonDtype dtype) { return FormatOf(dtype).bytes; }
const char* NameOf(TenonDtype dtype) { return FormatOf(dtype).name; }

std::string Text(Number value) {
  char text[96];
  const int length = std::snprintf(text, sizeof(text), "%.19Lg", value.real());
  if (value.imag() != 0)
    std::snprintf(text + length, sizeof(text) - length, "%+.19Lgi", value.imag());
  return text;
}

void Store(Number value, TenonDtype dtype, char* bytes) {
  const auto write = [&](auto converted) {
    std::memcpy(bytes, &converted, std::min<size_t>(SizeOf(dtype), sizeof(converted)));
  };
  if (dtype == TENON_BOOL) return write(value != Number());
  if (IsWhole(dtype)) return write(static_cast<int64_t>(value.real()));
  if (IsHalf(dtype)) return write(EncodeNarrow(value.real(), dtype));
  if (IsFloat8(dtype)) return write(EncodeNarrow(static_cast<float>(value.real()), dtype));
  // A real dtype keeps the first half.
  if (dtype == TENON_FLOAT32 || dtype == TENON_COMPLEX64) return write(std::complex<float>(value));
  write(std::complex<double>(value));
}

Number Load(const char* bytes, TenonDtype dtype) {
  if (IsHalf(dtype)) return DecodeNarrow(Read<uint16_t>(bytes), dtype);
  if (IsFloat8(dtype)) return DecodeNarrow(Read<uint8_t>(bytes), dtype);
  if (dtype == TENON_FLOAT32) return Read<float>(bytes);
  if (dtype == TENON_FLOAT64) return Read<double>(bytes);
  if (dtype == TENON_COMPLEX64) return {Read<float>(bytes), Read<float>(bytes + 4)};
  if (dtype == TENON_COMPLEX128) return {Read<double>(bytes), Read<double>(bytes + 8)};
  if (dtype == TENON_INT64) return Read<int64_t>(bytes);
  if (dtype == TENON_INT32) return Read<int32_t>(bytes);
  if (dtype == TENON_INT16) return Read<int16_t>(bytes);
  return dtype == TENON_INT8 ? Read<int8_t>(bytes) : Read<uint8_t>(bytes);
}

Number Rounded(Number value, TenonDtype dtype) {
  char bytes[16];
  Store(value, dtype, bytes);
  return Load(bytes, dtype);
}

std::vector<char> Encode(const std::vector<double>& values, TenonDtype dtype) {
  std::vector<char> bytes(values.size() * SizeOf(dtype));
  for (size_t i = 0; i < values.size(); ++i) Store(values[i], dtype, &bytes[i * SizeOf(dtype)]);
  return bytes;
}

std::vector<double> Decode(const std::vector<char>& bytes, TenonDtype dtype) {
  std::vector<double> values(bytes.size() / SizeOf(dtype));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = Load(&bytes[i * SizeOf(dtype)], dtype).real();
  }
  return values;
}

bool Matches(Number found, Number exact, TenonDtype dtype, Tolerance tolerance) {
  const Number nearest = Rounded(exact, dtype);
  if (Same(found.real(), nearest.real()) && Same(found.imag(), nearest.imag())) return true;
  const Real size = std::abs(exact);
  if (tolerance.roundings == 0 || IsWhole(dtype) || !std::isfinite(size)) return false;
  return std::abs(found - exact) <=
         Roundoff(dtype) * size + tolerance.roundings * Roundoff(tolerance.arithmetic) * (1 + size);
}

}  // namespace tenon::conformance
