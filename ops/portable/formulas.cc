#include "ops/portable/formulas.h"

#include <algorithm>
#include <cstdint>
#include <sstream>

namespace tenon::portable {
namespace {

using enum Pointwise::Trait;
constexpr unsigned kMath = kPromotes | kToFloat, kLogical = kPromotes | kToBool | kTakesBool;

// clang-format off
constexpr Pointwise kTable[] = {
    {"abs", "x", kListsOnly, "fabs(x)", "magnitude(x)"},
    {"add", "x y | alpha", kListsOnly, "x + alpha * y", "(T)(x + (u64)alpha * y)"},
    {"addcdiv", "x y z | value", kListsOnly, "x + value * y / z"},
    {"addcmul", "x y z | value", kListsOnly, "x + value * y * z", "(T)(x + (u64)value * y * z)"},
    {"clone", "x", kListsOnly, "x", "x"},
    {"cos", "x", kListsOnly, "cos(x)"},
    {"div", "x y", kListsOnly, "x / y"},
    {"exp", "x", kListsOnly, "exponential(x)"},
    {"lerp", "x y weight", kListsOnly, "interpolate(x, y, weight)"},
    {"log", "x", kListsOnly, "log(x)"},
    {"maximum", "x y", kListsOnly, "maximum(x, y)", "maximum(x, y)"},
    {"minimum", "x y", kListsOnly, "minimum(x, y)", "minimum(x, y)"},
    {"mul", "x y", kListsOnly, "x * y", "(T)((u64)x * y)"},
    {"neg", "x", kListsOnly, "-x", "negative(x)"},
    {"pow", "x y", kListsOnly, "y == 2 ? x * x : pow(x, y)"},
    {"reciprocal", "x", kListsOnly, "1 / x"},
    {"rsqrt", "x", kListsOnly, "1 / sqrt(x)"},
    {"sigmoid", "x", kListsOnly, "sigmoid(x)"},
    {"sin", "x", kListsOnly, "sin(x)"},
    {"sqrt", "x", kListsOnly, "sqrt(x)"},
    {"sub", "x y | alpha", kListsOnly, "x - alpha * y", "(T)(x - (u64)alpha * y)"},
    {"tanh", "x", kListsOnly, "hyperbolic_tangent(x)"},
    {"zero", "x", kListsOnly | kTakesBool, "0", "0"},

    {"acos", "x", kMath, "acos(x)"},
    {"acosh", "x", kMath, "acosh(x)"},
    {"asin", "x", kMath, "asin(x)"},
    {"asinh", "x", kMath, "asinh(x)"},
    {"atan", "x", kMath, "atan(x)"},
    {"atan2", "x y", kMath, "atan2(x, y)"},
    {"atanh", "x", kMath, "atanh(x)"},
    {"copysign", "x y", kMath, "copysign(x, y)"},
    {"cosh", "x", kMath, "cosh(x)"},
    {"digamma", "x", kMath, "digamma(x)"},
    {"erf", "x", kMath, "erf(x)"},
    {"erfc", "x", kMath, "erfc(x)"},
    {"erfinv", "x", kMath, "inverse_erf(x)"},
    {"exp2", "x", kMath, "exp2(x)"},
    {"expm1", "x", kMath, "expm1(x)"},
    {"hypot", "x y", kPromotes, "hypot(x, y)"},
    {"lgamma", "x", kMath, "lgamma(x)"},
    {"log10", "x", kMath, "log10(x)"},
    {"log1p", "x", kMath, "log1p(x)"},
    {"log2", "x", kMath, "log2(x)"},
    {"logaddexp", "x y", kPromotes, "log_add_exp(x, y)"},
    {"logaddexp2", "x y", kPromotes, "x == y && fabs(x) == INF ? x : maximum(x, y) + log1p(exp2(-fabs(x - y))) * R(1.4426950408889634)"},
    {"logit", "x | eps", kMath, "log_odds(has_eps && eps >= 0 ? (x < eps ? eps : x > 1 - eps ? 1 - eps : x) : x)"},
    {"logit_backward", "grad x | eps", 0, "has_eps && eps >= 0 ? (x < eps || x > 1 - eps ? 0 : grad / (x * (1 - x))) : x < 0 || x > 1 ? NOT_A_NUMBER : grad / (x * (1 - x))"},
    {"sinc", "x", kMath, "x == 0 ? 1 : sin(PI * x) / (PI * x)"},
    {"sinh", "x", kMath, "sinh(x)"},
    {"special_entr", "x", kMath, "x > 0 ? -x * log(x) : x == 0 ? 0 : x < 0 ? -INF : x"},
    {"special_xlog1py", "x y", kMath, "x == 0 && y == y ? 0 : x * log1p(y)"},
    {"tan", "x", kMath, "tan(x)"},
    {"xlogy", "x y", kMath, "x == 0 && y == y ? 0 : x * log(y)"},

    {"ceil", "x", 0, "ceil(x)", "x"},
    {"floor", "x", 0, "floor(x)", "x"},
    {"frac", "x", 0, "x - trunc(x)"},
    {"round", "x", 0, "rint(x)", "x"},
    {"trunc", "x", 0, "trunc(x)", "x"},
    {"sgn", "x", kTakesBool, "sign_of(x)", "sign_of(x)"},
    {"sign", "x", kTakesBool, "sign_of(x)", "sign_of(x)"},
    {"signbit", "x", kLogical, "copysign((T)1, x) < 0", "x < 0"},
    {"isneginf", "x", kLogical, "x == -INF", "0"},
    {"isposinf", "x", kLogical, "x == INF", "0"},
    {"nan_to_num", "x | no_number high low", kTakesBool, "x != x ? (has_no_number ? no_number : 0) : x == INF ? (has_high ? high : largest(out.dtype)) : x == -INF ? (has_low ? low : -largest(out.dtype)) : x", "x"},
    {"nextafter", "x y", kPromotes, "next_toward(x, y, out.dtype)"},

    {"floor_divide", "x y", kPromotes | kDivides, "floor_divide(x, y)", "floor_divide(x, y)"},
    // ATen rounds these operands to a 16-bit result's dtype, which changes the answer wholly.
    {"fmod", "x y", kPromotes | kDivides, "fmod(rounded(x, out.dtype), rounded(y, out.dtype))", "truncated_modulo(x, y)"},
    {"remainder", "x y", kPromotes | kDivides, "modulo(rounded(x, out.dtype), rounded(y, out.dtype))", "modulo(x, y)"},
    {"fmax", "x y", kPromotes | kTakesBool, "fmax(x, y)", "maximum(x, y)"},
    {"fmin", "x y", kPromotes | kTakesBool, "fmin(x, y)", "minimum(x, y)"},
    {"gcd", "x y", kPromotes, nullptr, "common_divisor(x, y)"},
    {"lcm", "x y", kPromotes, nullptr, "magnitude(narrow((T)((u64)truncated_divide(x, common_divisor(x, y)) * y), greatest(compute, DT_INT32)))"},
    {"heaviside", "x y", kTakesBool, "x == 0 ? y : x > 0", "x == 0 ? y : x > 0"},
    {"logical_and", "x y", kLogical, "x != 0 && y != 0", "x != 0 && y != 0"},
    {"logical_or", "x y", kLogical, "x != 0 || y != 0", "x != 0 || y != 0"},
    {"logical_xor", "x y", kLogical, "(x != 0) != (y != 0)", "(x != 0) != (y != 0)"},
    {"__ilshift_", "x y", kPromotes, nullptr, "shifted_left(x, y)"},
    {"__irshift_", "x y", kPromotes, nullptr, "shifted_right(x, y)"},
    {"__lshift_", "x y", kPromotes, nullptr, "shifted_left(x, y)"},
    {"__rshift_", "x y", kPromotes, nullptr, "shifted_right(x, y)"},
    {"bitwise_left_shift", "x y", kPromotes, nullptr, "shifted_left(x, y)"},
    {"bitwise_right_shift", "x y", kPromotes, nullptr, "shifted_right(x, y)"},
    {"clamp", "x low high", kPromotes, "minimum(has_low ? maximum(x, low) : x, has_high ? high : HIGHEST)", "minimum(has_low ? maximum(x, low) : x, has_high ? high : HIGHEST)"},
    {"clamp_max", "x y", kPromotes, "minimum(x, y)", "minimum(x, y)"},
    {"clamp_min", "x y", kPromotes, "maximum(x, y)", "maximum(x, y)"},

    {"_prelu_kernel", "x weight", 0, "x > 0 ? x : weight * x"},
    {"elu", "x | alpha scale input_scale", 0, "x > 0 ? x * scale : expm1(x * input_scale) * (alpha * scale)"},
    {"hardshrink", "x | limit", 0, "x >= -limit && x <= limit ? 0 : x"},
    {"hardshrink_backward", "grad x | limit", 0, "x >= -limit && x <= limit ? 0 : grad"},
    {"hardsigmoid", "x", 0, "minimum(maximum(x + 3, 0), 6) / 6"},
    {"hardsigmoid_backward", "grad x", 0, "x > -3 && x < 3 ? grad / 6 : 0"},
    {"hardswish", "x", 0, "x * minimum(maximum(x + 3, 0), 6) / 6"},
    {"hardswish_backward", "grad x", 0, "x <= -3 ? 0 : x < 3 ? grad * (x / 3 + R(0.5)) : grad"},
    {"hardtanh", "x | low high", 0, "minimum(maximum(x, low), high)"},
    {"hardtanh_backward", "grad x | low high", 0, "x <= low || x >= high ? 0 : grad"},
    {"leaky_relu", "x | slope", 0, "x > 0 ? x : x * slope"},
    {"leaky_relu_backward", "grad x | slope is_result", 0, "x > 0 ? grad : grad * slope", nullptr, [](const double* p) { return p[0] >= 0 || p[1] == 0; }},
    {"mish", "x", 0, "x * mish_gate(x)"},
    {"mish_backward", "grad x", 0, "grad * mish_slope(x)"},
    {"native_dropout_backward", "grad mask | scale", kPromotes, "grad * mask * scale"},
    {"softplus", "x | beta limit", 0, "x * beta > limit ? x : soft_plus(x * beta) / beta"},
    {"softplus_backward", "grad x | beta limit", 0, "x * beta > limit ? grad : grad * sigmoid(x * beta)"},
    {"softshrink", "x | limit", 0, "x > limit ? x - limit : x < -limit ? x + limit : x * 0", nullptr, [](const double* p) { return p[0] >= 0 && p[0] <= 65504; }},
    {"softshrink_backward", "grad x | limit", 0, "x >= -limit && x <= limit ? 0 : grad"},
    {"threshold", "x | limit value", 0, "x <= limit ? value : x", "x <= limit ? value : x"},
    {"threshold_backward", "grad x | limit", 0, "x <= limit ? 0 : grad"},
};
// clang-format on

}  // namespace

std::span<const Pointwise> PointwiseTable() { return kTable; }

Names::Names(std::string_view names) : operands(SIZE_MAX) {
  std::istringstream words{std::string(names)};
  for (std::string word; words >> word;) {
    if (word == "|") {
      operands = all.size();
    } else {
      all.push_back(word);
    }
  }
  operands = std::min(operands, all.size());
}

}  // namespace tenon::portable
