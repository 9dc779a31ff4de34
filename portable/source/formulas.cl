// The longer functions of ops/portable/formulas.cc.

#if FLOATING

TENON_FUNCTION T log_odds(T p) { return log(p / (1 - p)); }
TENON_FUNCTION T soft_plus(T x) { return maximum(x, 0) + log1p(exponential(-fabs(x))); }

// tanh(soft_plus(x)) as a ratio. A library's tanh may never reach 1, and x magnifies
// the gap.
TENON_FUNCTION T mish_gate(T x) {
  const T e = exponential(minimum(x, 20)), n = e * (e + 2);
  return n / (n + 2);
}

TENON_FUNCTION T mish_slope(T x) {
  const T e = exponential(minimum(x, 20)), d = e * (e + 2) + 2;
  return mish_gate(x) + x * (x > 20 ? 0 : 4 * (e / d) * ((e + 1) / d));
}

TENON_FUNCTION T largest(int dtype) {
  if (dtype == DT_FLOAT16) return 65504;
  if (dtype == DT_BFLOAT16) return from_bfloat16(0x7f7fu);
  return nextafter(INF, (T)0);
}

TENON_FUNCTION T next_toward(T x, T y, int dtype) {
  if (dtype != DT_FLOAT16 && dtype != DT_BFLOAT16) return nextafter(x, y);
  x = rounded(x, dtype);
  y = rounded(y, dtype);
  if (x != x || y != y || x == y) return x != x ? x : y;
  const u32 own = dtype == DT_FLOAT16 ? to_float16((float)x) : to_bfloat16((float)x);
  const u32 code = x == 0 ? (y < 0 ? 0x8001u : 1u) : (x < y) == (x > 0) ? own + 1 : own - 1;
  return dtype == DT_FLOAT16 ? from_float16(code) : from_bfloat16(code);
}

// Winitzki's approximation, refined by Halley's method. Near 1 the error is taken from erfc, which
// keeps its digits there.
TENON_FUNCTION T inverse_erf(T y) {
  const T size = fabs(y);
  if (!(size < 1)) return size == 1 ? y * INF : NOT_A_NUMBER;
  const T logarithm = log1p(-size) + log1p(size), middle = R(4.3307) + logarithm / 2;
  T x =
      size < R(0.1) ? size * R(0.886) : sqrt(sqrt(middle * middle - logarithm / R(0.147)) - middle);
  for (int pass = 0; pass < 3; ++pass) {
    const T error = size < R(0.5) ? erf(x) - size : (1 - size) - erfc(x);
    x -= error / (R(1.1283791670955126) * exp(-x * x) + x * error);
  }
  return copysign(x, y);
}

// By reflection and recurrence up to 10, and then by the asymptotic series.
TENON_FUNCTION T digamma(T x) {
  if (x == 0) return copysign(INF, -x);
  if (x < 0 && x == trunc(x)) return NOT_A_NUMBER;
  T sum = x < 0 ? -PI / tan(PI * (x - rint(x))) : 0;
  for (x = x < 0 ? 1 - x : x; x < 10; x += 1) sum -= 1 / x;
  const T z = 1 / (x * x);
  T series = R(1.0) / 12;
  series = series * z - R(691.0) / 32760;
  series = series * z + R(1.0) / 132;
  series = series * z - R(1.0) / 240;
  series = series * z + R(1.0) / 252;
  series = series * z - R(1.0) / 120;
  series = series * z + R(1.0) / 12;
  return sum + log(x) - 1 / (2 * x) - series * z;
}

#else

TENON_FUNCTION T shifted_left(T x, T by) { return by < 0 || by > 63 ? 0 : (T)((u64)x << by); }
TENON_FUNCTION T shifted_right(T x, T by) { return x >> (by < 0 || by > 63 ? 63 : by); }

TENON_FUNCTION T common_divisor(T a, T b) {
  while (b != 0) {
    const T rest = truncated_modulo(a, b);
    a = b;
    b = rest;
  }
  return magnitude(a);
}

TENON_FUNCTION T whole_power(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  u64 result = 1;
  for (u64 factor = (u64)base; exponent != 0; exponent >>= 1, factor *= factor) {
    if (exponent & 1) result *= factor;
  }
  return (T)result;
}

#endif
