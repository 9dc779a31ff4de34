// The elementwise kernel, with one check for each operation.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

constexpr Real kPi = std::numbers::pi_v<Real>;

enum Traits {
  kWhole = 1,
  kBool = 2,
  kFloat = 4,
  kComplex = 8,
  kEvery = 15,
  kCompares = 16,
  kScaled = 32,    // Takes alpha.
  kSpecials = 64,  // Has one right answer for NaN and the infinities.
  kSaturates = 128
};

struct Operation {
  int32_t code;
  const char* name;
  int operands, traits;
};

constexpr Operation kOperations[] = {
    {TENON_NEG, "neg", 1, kWhole | kFloat | kComplex | kSpecials},
    {TENON_ABS, "abs", 1, kWhole | kFloat | kSpecials},
    {TENON_RECIPROCAL, "reciprocal", 1, kFloat | kComplex | kSpecials},
    {TENON_SQRT, "sqrt", 1, kFloat | kSpecials},
    {TENON_RSQRT, "rsqrt", 1, kFloat | kSpecials},
    {TENON_EXP, "exp", 1, kFloat | kSpecials},
    {TENON_LOG, "log", 1, kFloat | kSpecials},
    {TENON_SIN, "sin", 1, kFloat | kSpecials},
    {TENON_COS, "cos", 1, kFloat | kSpecials},
    {TENON_TANH, "tanh", 1, kFloat | kSpecials | kSaturates},
    {TENON_SIGMOID, "sigmoid", 1, kFloat | kSpecials | kSaturates},
    {TENON_SILU, "silu", 1, kFloat | kSaturates},
    {TENON_GELU, "gelu", 1, kFloat | kSaturates},
    {TENON_GELU_TANH, "gelu_tanh", 1, kFloat | kSaturates},
    {TENON_NOT, "not", 1, kWhole | kBool},
    {TENON_ADD, "add", 2, kEvery | kScaled | kSpecials},
    {TENON_MUL, "mul", 2, kEvery | kSpecials},
    {TENON_DIV, "div", 2, kFloat | kComplex | kSpecials},
    {TENON_POW, "pow", 2, kFloat},
    {TENON_MAXIMUM, "maximum", 2, kWhole | kBool | kFloat | kSpecials},
    {TENON_MINIMUM, "minimum", 2, kWhole | kBool | kFloat | kSpecials},
    {TENON_EQ, "eq", 2, kEvery | kCompares | kSpecials},
    {TENON_NE, "ne", 2, kEvery | kCompares | kSpecials},
    {TENON_LT, "lt", 2, kWhole | kBool | kFloat | kCompares | kSpecials},
    {TENON_LE, "le", 2, kWhole | kBool | kFloat | kCompares | kSpecials},
    {TENON_AND, "and", 2, kWhole | kBool},
    {TENON_OR, "or", 2, kWhole | kBool},
    {TENON_XOR, "xor", 2, kWhole | kBool},
    {TENON_TANH_BACKWARD, "tanh_backward", 2, kFloat},
    {TENON_SIGMOID_BACKWARD, "sigmoid_backward", 2, kFloat},
    {TENON_SILU_BACKWARD, "silu_backward", 2, kFloat | kSaturates},
    {TENON_GELU_BACKWARD, "gelu_backward", 2, kFloat | kSaturates},
    {TENON_GELU_TANH_BACKWARD, "gelu_tanh_backward", 2, kFloat | kSaturates},
    {TENON_WHERE, "where", 3, kEvery | kSpecials},
    {TENON_LERP, "lerp", 3, kFloat | kComplex},
    {TENON_ADDCMUL, "addcmul", 3, kWhole | kFloat | kComplex | kScaled},
    {TENON_ADDCDIV, "addcdiv", 3, kFloat | kComplex | kScaled},
};

// clang-format off
template <typename T>
T Arithmetic(int32_t op, T x, T y, T z, T alpha) {
  switch (op) {
    case TENON_NEG: return -x;
    case TENON_RECIPROCAL: return T(1) / x;
    case TENON_ADD: return x + alpha * y;
    case TENON_MUL: return x * y;
    case TENON_DIV: return x / y;
    case TENON_EQ: return T(x == y);
    case TENON_NE: return T(x != y);
    case TENON_WHERE: return x != T(0) ? y : z;
    case TENON_LERP: return x + z * (y - x);
    case TENON_ADDCMUL: return x + alpha * y * z;
    default: return x + alpha * y / z;
  }
}

int64_t OnIntegers(int32_t op, int64_t x, int64_t y, int64_t z, int64_t alpha, bool boolean) {
  switch (op) {
    case TENON_ABS: return x < 0 ? -static_cast<uint64_t>(x) : x;
    case TENON_NOT: return boolean ? 1 - x : ~x;
    case TENON_MAXIMUM: return std::max(x, y);
    case TENON_MINIMUM: return std::min(x, y);
    case TENON_LT: return x < y;
    case TENON_LE: return x <= y;
    case TENON_AND: return x & y;
    case TENON_OR: return x | y;
    case TENON_XOR: return x ^ y;
    default: return Arithmetic<uint64_t>(op, x, y, z, alpha);
  }
}

Real OnReals(int32_t op, Real x, Real y, Real z, Real alpha) {
  const auto logistic = [](Real v) { return (1 + std::tanh(v / 2)) / 2; };
  const auto gaussian = [](Real v) { return (1 + std::erf(v / std::sqrt(2.0L))) / 2; };
  // GELU's approximation is v * logistic(cubic(v)).
  const Real linear = std::sqrt(8 / kPi), third = linear * 0.044715L;
  const auto cubic = [&](Real v) { return linear * v + third * v * v * v; };
  const auto slope = [&](Real v) { return logistic(v) * logistic(-v); };
  switch (op) {
    case TENON_ABS: return std::abs(x);
    case TENON_SQRT: return std::sqrt(x);
    case TENON_RSQRT: return 1 / std::sqrt(x);
    case TENON_EXP: return std::exp(x);
    case TENON_LOG: return std::log(x);
    case TENON_SIN: return std::sin(x);
    case TENON_COS: return std::cos(x);
    case TENON_TANH: return std::tanh(x);
    case TENON_SIGMOID: return logistic(x);
    case TENON_SILU: return x * logistic(x);
    case TENON_GELU: return x * gaussian(x);
    case TENON_GELU_TANH: return x * logistic(cubic(x));
    case TENON_POW: return std::pow(x, y);
    case TENON_MAXIMUM: return std::isunordered(x, y) ? NAN : std::max(x, y);
    case TENON_MINIMUM: return std::isunordered(x, y) ? NAN : std::min(x, y);
    case TENON_LT: return x < y;
    case TENON_LE: return x <= y;
    case TENON_TANH_BACKWARD: return x - x * y * y;
    case TENON_SIGMOID_BACKWARD: return x * (y - y * y);
    case TENON_SILU_BACKWARD: return x * (logistic(y) + y * slope(y));
    case TENON_GELU_BACKWARD: return x * (gaussian(y) + y * std::exp(-y * y / 2) / std::sqrt(2 * kPi));
    case TENON_GELU_TANH_BACKWARD:
      return x * (logistic(cubic(y)) + y * slope(cubic(y)) * (linear + 3 * third * y * y));
    default: return Arithmetic(op, x, y, z, alpha);
  }
}
// clang-format on

int KindOf(TenonDtype dtype) {
  if (IsWhole(dtype)) return dtype == TENON_BOOL ? kBool : kWhole;
  return IsComplex(dtype) ? kComplex : kFloat;
}

void Elementwise(const Operation& op, TestCase& test) {
  TenonDtype dtype = test.AnyDtype();
  while ((op.traits & KindOf(dtype)) == 0) dtype = test.AnyDtype();
  const TenonDtype compute = Widened(dtype);
  const Shape shape = test.AnyShape(0);
  const Tensor* out = nullptr;
  const TenonOperand* operands[3] = {};
  Values inputs[3];
  std::ranges::fill(inputs, [](int64_t) { return Number(); });
  const int constant = op.operands > 1 && test.OneIn(3) ? test.Between(0, op.operands - 1) : -1;
  for (int i = 0; i < op.operands; ++i) {
    TenonDtype own = dtype;
    if (op.code == TENON_WHERE && i == 0) {
      own = TENON_BOOL;
    } else if (i > 0 && dtype > TENON_INT8 && !IsComplex(dtype) && test.OneIn(4)) {
      own = IsWhole(dtype) ? TENON_INT8
                           : test.Pick({TENON_FLOAT16, TENON_BFLOAT16, TENON_BOOL, TENON_INT64});
    }
    Values values = own == TENON_INT64 && own != dtype ? test.Integers(-3, 3) : test.AnyValues(own);
    if (IsFloating(own) && op.traits & kSpecials) {
      values = test.WithSpecials(values, 12, {NAN, INFINITY, -INFINITY});
    }
    if (op.traits & kSaturates && i == op.operands - 1) {
      values = test.WithSpecials(values, 12, {-100, 100});
    }
    if (i == constant) {
      const Number value = Rounded(values(0), own);
      operands[i] = test.Operand(nullptr, test.Scalar(value, own));
      inputs[i] = [value](int64_t) { return value; };
      continue;
    }
    const bool in_place = !out && own == dtype && !(op.traits & kCompares) && test.OneIn(5);
    const char* name = std::array{"x", "y", "z"}[i];
    const Tensor* tensor =
        in_place ? out = test.Out(name, shape, own, values) : test.In(name, shape, own, values);
    operands[i] = test.Operand(tensor);
    inputs[i] = [tensor](int64_t at) { return tensor->at(at); };
  }
  if (out == nullptr) {
    const TenonDtype wider = IsWhole(dtype) ? TENON_INT64 : compute;
    out = test.Out("out", shape,
                   op.traits & kCompares ? TENON_BOOL : test.Pick({dtype, dtype, wider}));
  }
  const bool scaled = op.traits & kScaled && dtype != TENON_BOOL && test.OneIn(2);
  const Real alpha = !scaled ? 1 : IsWhole(dtype) ? 3 : -0.75;
  test.Note("computed in ", NameOf(compute));
  if (!test.Run(&TenonKernels::elementwise,
                {0, op.code, compute, out, operands[0], operands[1], operands[2],
                 scaled ? test.Scalar(alpha, dtype) : nullptr})) {
    return;
  }
  const auto exact = [&](int64_t i) -> Number {
    const Number x = inputs[0](i), y = inputs[1](i), z = inputs[2](i);
    if (IsComplex(dtype)) return Arithmetic<Number>(op.code, x, y, z, alpha);
    if (IsFloating(dtype)) return OnReals(op.code, x.real(), y.real(), z.real(), alpha);
    return Rounded(OnIntegers(op.code, x.real(), y.real(), z.real(), alpha, dtype == TENON_BOOL),
                   compute);
  };
  test.Expect(out, exact, {compute, 64});
}

}  // namespace

Checks ElementwiseChecks() {
  Checks checks;
  for (const Operation& op : kOperations) {
    checks.push_back(KernelCheck(Join("kernel.elementwise.", op.name),
                                 op.traits & kWhole ? 100 : 40, std::bind_front(Elementwise, op)));
  }
  return checks;
}

}  // namespace tenon::conformance
