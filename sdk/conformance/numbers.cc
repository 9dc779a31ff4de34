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
  };
  return kFormats[dtype - TENON_BOOL];
}

uint16_t EncodeHalf(double value, const Format& format) {
  const int bits = format.fraction_bits, bias = format.bias;
  const int64_t infinity = (2 * bias + 1) << bits, sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return 0x7fff;
  if (std::isinf(value)) return sign | infinity;
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  const int64_t steps = std::llrint(std::ldexp(std::abs(value), bits - exponent));
  return sign | std::min(infinity, (int64_t{exponent + bias - 1} << bits) + steps);
}

double DecodeHalf(uint16_t code, const Format& format) {
  const int bits = format.fraction_bits, bias = format.bias;
  const int exponent = (code & 0x7fff) >> bits, fraction = code & ((1 << bits) - 1);
  const double sign = code & 0x8000 ? -1 : 1;
  if (exponent == 2 * bias + 1) return fraction != 0 ? NAN : sign * INFINITY;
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
  if (IsHalf(dtype)) return write(EncodeHalf(value.real(), FormatOf(dtype)));
  // A real dtype keeps the first half.
  if (dtype == TENON_FLOAT32 || dtype == TENON_COMPLEX64) return write(std::complex<float>(value));
  write(std::complex<double>(value));
}

Number Load(const char* bytes, TenonDtype dtype) {
  if (IsHalf(dtype)) return DecodeHalf(Read<uint16_t>(bytes), FormatOf(dtype));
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
