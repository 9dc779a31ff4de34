// What the kernels that torch.compile writes need besides the other sources. They mix dtypes, so
// each of their variables has its own type, and T is always float.

// The type of a size that is no whole number.
#if HAS_FLOAT64
typedef double real;
typedef union {
  double value;
  i64 bits;
} WideBits;

TENON_FUNCTION double double_of_bits(i64 bits) {
  WideBits both;
  both.bits = bits;
  return both.value;
}

TENON_FUNCTION i64 bits_of_double(double value) {
  WideBits both;
  both.value = value;
  return both.bits;
}
#define REAL(word) double_of_bits(word)
#else
typedef float real;
#define REAL(word) float_of_bits((u32)(word))
#endif

// No element of a kernel reads what another writes. Left to prove that of many pointers, a CPU's
// compiler gives up on vectors.
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT
#endif

// None of these traps. A divisor of 0 is the caller's to report.
TENON_FUNCTION i64 whole_quotient(i64 a, i64 b) {
  return b == 0 ? 0 : b == -1 ? (i64)(0 - (u64)a) : (a | b) >= 0 ? quotient(a, b) : a / b;
}
TENON_FUNCTION i64 whole_rest(i64 a, i64 b) { return (i64)(a - (u64)whole_quotient(a, b) * b); }
TENON_FUNCTION i64 floored_quotient(i64 a, i64 b) {
  return whole_quotient(a, b) - (whole_rest(a, b) != 0 && (a < 0) != (b < 0) ? 1 : 0);
}
TENON_FUNCTION i64 floored_rest(i64 a, i64 b) { return (i64)(a - (u64)floored_quotient(a, b) * b); }

#if VECTOR_WIDTH > 1
// Without branches, for the same reason as `exponential`. Near 0 each is its Taylor series.
TENON_FUNCTION float error_function(float x) {
  const float u = x * x;
  float series = -1.0f / 75600;
  series = series * u + 1.0f / 9360;
  series = series * u - 1.0f / 1320;
  series = series * u + 1.0f / 216;
  series = series * u - 1.0f / 42;
  series = series * u + 1.0f / 10;
  series = series * u - 1.0f / 3;
  const float far = copysign(1 - 2 * normal_cdf(fabs(x) * -1.41421356f), x);
  return u < 0.5625f ? x * (1.12837917f * (series * u + 1)) : far;
}

TENON_FUNCTION float fused_tanh(float x) {
  const float u = x * x;
  float series = -1382.0f / 155925;
  series = series * u + 62.0f / 2835;
  series = series * u - 17.0f / 315;
  series = series * u + 2.0f / 15;
  series = series * u - 1.0f / 3;
  const float far = copysign(1 - 2 / (exponential(2 * fabs(x)) + 1), x);
  return u < 0.1225f ? x * (series * u + 1) : far;
}
#else
#define error_function erf
#define fused_tanh hyperbolic_tangent
#endif
