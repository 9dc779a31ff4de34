// Functions of T that formulas share, and the reducers.

// These give NaN if either is.
TENON_FUNCTION T maximum(T a, T b) { return a > b || a != a ? a : b; }
TENON_FUNCTION T minimum(T a, T b) { return a < b || a != a ? a : b; }
TENON_FUNCTION T sign_of(T x) { return (T)((x > 0) - (x < 0)); }

#if FLOATING

#define INF ((T)float_of_bits(0x7f800000u))
#define NOT_A_NUMBER ((T)float_of_bits(0x7fc00000u))
#define PI R(3.14159265358979323846)
#define LOWEST (-INF)
#define HIGHEST INF

TENON_FUNCTION T magnitude(T x) { return fabs(x); }

// What storing a value in a tensor of `dtype` would make of it.
TENON_FUNCTION T rounded(T value, int dtype) {
  if (dtype == DT_FLOAT16) return from_float16(to_float16((float)value));
  if (dtype == DT_BFLOAT16) return from_bfloat16(to_bfloat16((float)value));
  return dtype == DT_FLOAT32 ? (float)value : value;
}

#if T_DTYPE == DT_FLOAT32 && VECTOR_WIDTH > 1
// A CPU's library has branches or calls in these, which keep a loop from being vectorised.

// It is within two units in the last place.
TENON_FUNCTION float exponential(float x) {
  const float bounded = x < -104.0f ? -104.0f : x > 89.0f ? 89.0f : x;
  const float shifted = bounded * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
  const float r = bounded - whole * 0.693359375f + whole * 2.12194440e-4f;
  float series = 1.0f / 5040;
  series = series * r + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  // In two factors, since 2^whole alone may be out of range.
  const int power = (int)(bits_of_float(shifted) - 0x4b400000u), some = power >> 1;
  return (series * r * r + r + 1.0f) * float_of_bits((u32)(some + 127) << 23) *
         float_of_bits((u32)(power - some + 127) << 23);
}

// erfc(z) is exp(-z^2) t p(t) for t = 2 / (2 + z), where p is a least-squares fit that is within
// 6e-8 of the truth up to z = 12. Past that, the result underflows.
TENON_FUNCTION float normal_cdf(float x) {
  const float t = 2 / (2 + fabs(x) * 0.70710678f), u = t - 0.5f;
  float p = -0.0601963699f;
  p = p * u + 0.049079803f;
  p = p * u + 0.0954757766f;
  p = p * u - 0.103154658f;
  p = p * u - 0.171870265f;
  p = p * u + 0.145750044f;
  p = p * u + 0.558939102f;
  p = p * u + 0.687160835f;
  p = p * u + 0.510791372f;
  const float tail = exponential(x * x / -2) * t * p / 2;
  return x < 0 ? tail : 1 - tail;
}
#else
TENON_FUNCTION T exponential(T x) { return exp(x); }
TENON_FUNCTION T normal_cdf(T x) { return erfc(x * R(-0.70710678118654752440)) / 2; }
#endif

// A library's may stop one step short of 1. GELU multiplies what is left by x, however large.
TENON_FUNCTION T hyperbolic_tangent(T x) {
  return fabs(x) > (T_DTYPE == DT_FLOAT32 ? R(9.011) : R(19.062)) ? copysign((T)1, x) : tanh(x);
}

TENON_FUNCTION T sigmoid(T x) { return 1 / (1 + exponential(-x)); }

TENON_FUNCTION T normal_pdf(T x) { return exponential(x * x / -2) * R(0.39894228040143267794); }

// GELU is x times normal_cdf, or times this approximation of it.
#define GELU_LINEAR R(1.59576912160573071176)
#define GELU_CUBIC (GELU_LINEAR * R(0.044715))
TENON_FUNCTION T tanh_gate(T x) { return sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x)); }
TENON_FUNCTION T tanh_gate_slope(T x) {
  const T gate = tanh_gate(x);
  return gate * (1 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x);
}

// The second form is the exact one near 1.
TENON_FUNCTION T interpolate(T from, T to, T weight) {
  return fabs(weight) < R(0.5) ? from + weight * (to - from) : to - (to - from) * (1 - weight);
}

TENON_FUNCTION T log_add_exp(T a, T b) {
  return a == b && fabs(a) == INF ? a : maximum(a, b) + log1p(exp(-fabs(a - b)));
}

// As Python's % and //.
TENON_FUNCTION T modulo(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

TENON_FUNCTION T floor_divide(T a, T b) {
  if (b == 0) return a / b;
  const T rest = fmod(a, b);
  const T whole = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
  if (whole == 0) return copysign((T)0, a / b);
  return floor(whole) + (whole - floor(whole) > R(0.5) ? 1 : 0);
}

#else

#define LOWEST (-MOST_I64 - 1)
#define HIGHEST MOST_I64

TENON_FUNCTION T negative(T x) { return (T)(0 - (u64)x); }
TENON_FUNCTION T magnitude(T x) { return x < 0 ? negative(x) : x; }

// These four never trap. A divisor of 0 is the caller's to report.
TENON_FUNCTION T truncated_divide(T a, T b) { return b == 0 ? 0 : b == -1 ? negative(a) : a / b; }
TENON_FUNCTION T truncated_modulo(T a, T b) { return b == 0 || b == -1 ? 0 : a % b; }

TENON_FUNCTION T modulo(T a, T b) {
  const T rest = truncated_modulo(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

TENON_FUNCTION T floor_divide(T a, T b) {
  return truncated_divide(a, b) - (truncated_modulo(a, b) != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

#endif

// The values of Reducer.
#if !defined(REDUCER)
#elif REDUCER == 1
#define IDENTITY 0
TENON_FUNCTION T combine(T a, T b) { return a + b; }
#elif REDUCER == 2
#define IDENTITY 1
TENON_FUNCTION T combine(T a, T b) { return a * b; }
#elif REDUCER == 3
#define IDENTITY LOWEST
#define BEATS(a, b) ((a) > (b))
TENON_FUNCTION T combine(T a, T b) { return maximum(a, b); }
#elif REDUCER == 4
#define IDENTITY HIGHEST
#define BEATS(a, b) ((a) < (b))
TENON_FUNCTION T combine(T a, T b) { return minimum(a, b); }
#else
#define IDENTITY LOWEST
TENON_FUNCTION T combine(T a, T b) { return log_add_exp(a, b); }
#endif
