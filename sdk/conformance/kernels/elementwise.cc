// Level 2: cast, fill, elementwise and random.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

constexpr Real kPi = std::numbers::pi_v<Real>;

// Each pair of dtypes in turn.
void Cast(Trial& trial) {
  const TenonDtype from = TENON_BOOL + trial.number % 12, to = TENON_BOOL + trial.number / 12 % 12;
  Values values = trial.AnyValues(from);
  if (!IsWhole(from) && IsWhole(to) && to != TENON_BOOL) {
    values = trial.Uniforms(to == TENON_UINT8 ? 0 : -120, 120);  // C defines nothing out of range.
  } else if (IsFloating(from)) {
    values = trial.Sprinkled(
        values, 4,
        {NAN, INFINITY, -INFINITY, 1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1p-11, 1 + 0x3p-11, 65520, 1e-7});
  }
  // To 16 bits, a driver may round through float32.
  if (IsHalf(to)) {
    if (from == TENON_INT32 || from == TENON_INT64) values = trial.Integers(-70'000, 70'000);
    values = [exact = values](int64_t i) { return Rounded(exact(i), TENON_COMPLEX64); };
  }
  const Shape shape = trial.AnyShape(0);
  const Tensor *in = trial.In("in", shape, from, values), *out = trial.Out("out", shape, to);
  if (from == to && from != TENON_BOOL) trial.Scramble(in);
  if (!trial.Run(&TenonKernels::cast, {.out = out, .in = in})) return;
  if (from == to) return trial.ExpectSameBits(out, in);
  trial.Expect(out, [&](int64_t i) { return in->at(i); });
}

void Fill(Trial& trial) {
  const TenonDtype dtype = trial.AnyDtype();
  const bool ramp = dtype != TENON_BOOL && trial.OneIn(2);
  const Number start = ramp ? trial.Between(0, 9) : Rounded(trial.AnyValues(dtype)(0), dtype);
  const Real step = !ramp            ? 0
                    : IsWhole(dtype) ? Rounded(trial.Between(-3, 3), dtype).real()
                                     : trial.Between(-9, 9) / 10.0;
  const Tensor* out = trial.Out("out", trial.AnyShape(0), dtype);
  const TenonFill call = {.out = out,
                          .start = trial.Scalar(start, dtype),
                          .step = ramp ? trial.Scalar(step, dtype) : nullptr};
  if (!trial.Run(&TenonKernels::fill, call)) return;
  const Slack slack = {IsHalf(dtype) ? TENON_FLOAT32 : TENON_FLOAT64,
                       ramp && !IsWhole(dtype) ? 32.0L : 0};
  trial.Expect(out, [&](int64_t i) { return start + i * step; }, slack);
}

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

void Elementwise(const Operation& op, Trial& trial) {
  TenonDtype dtype = trial.AnyDtype();
  while ((op.traits & KindOf(dtype)) == 0) dtype = trial.AnyDtype();
  const TenonDtype compute = Widened(dtype);
  const Shape shape = trial.AnyShape(0);
  const Tensor* out = nullptr;
  const TenonOperand* operands[3] = {};
  Values inputs[3];
  std::ranges::fill(inputs, [](int64_t) { return Number(); });
  const int constant = op.operands > 1 && trial.OneIn(3) ? trial.Between(0, op.operands - 1) : -1;
  for (int i = 0; i < op.operands; ++i) {
    TenonDtype own = dtype;
    if (op.code == TENON_WHERE && i == 0) {
      own = TENON_BOOL;
    } else if (i > 0 && dtype > TENON_INT8 && !IsComplex(dtype) && trial.OneIn(4)) {
      own = IsWhole(dtype) ? TENON_INT8
                           : trial.Pick({TENON_FLOAT16, TENON_BFLOAT16, TENON_BOOL, TENON_INT64});
    }
    Values values =
        own == TENON_INT64 && own != dtype ? trial.Integers(-3, 3) : trial.AnyValues(own);
    if (IsFloating(own) && op.traits & kSpecials) {
      values = trial.Sprinkled(values, 12, {NAN, INFINITY, -INFINITY});
    }
    if (op.traits & kSaturates && i == op.operands - 1) {
      values = trial.Sprinkled(values, 12, {-100, 100});
    }
    if (i == constant) {
      const Number value = Rounded(values(0), own);
      operands[i] = trial.Operand(nullptr, trial.Scalar(value, own));
      inputs[i] = [value](int64_t) { return value; };
      continue;
    }
    const bool in_place = !out && own == dtype && !(op.traits & kCompares) && trial.OneIn(5);
    const char* name = std::array{"x", "y", "z"}[i];
    const Tensor* tensor =
        in_place ? out = trial.Out(name, shape, own, values) : trial.In(name, shape, own, values);
    operands[i] = trial.Operand(tensor);
    inputs[i] = [tensor](int64_t at) { return tensor->at(at); };
  }
  if (out == nullptr) {
    const TenonDtype wider = IsWhole(dtype) ? TENON_INT64 : compute;
    out = trial.Out("out", shape,
                    op.traits & kCompares ? TENON_BOOL : trial.Pick({dtype, dtype, wider}));
  }
  const bool scaled = op.traits & kScaled && dtype != TENON_BOOL && trial.OneIn(2);
  const Real alpha = !scaled ? 1 : IsWhole(dtype) ? 3 : -0.75;
  trial.Note("computed in ", NameOf(compute));
  if (!trial.Run(&TenonKernels::elementwise,
                 {0, op.code, compute, out, operands[0], operands[1], operands[2],
                  scaled ? trial.Scalar(alpha, dtype) : nullptr})) {
    return;
  }
  const auto exact = [&](int64_t i) -> Number {
    const Number x = inputs[0](i), y = inputs[1](i), z = inputs[2](i);
    if (IsComplex(dtype)) return Arithmetic<Number>(op.code, x, y, z, alpha);
    if (IsFloating(dtype)) return OnReals(op.code, x.real(), y.real(), z.real(), alpha);
    return Rounded(OnIntegers(op.code, x.real(), y.real(), z.real(), alpha, dtype == TENON_BOOL),
                   compute);
  };
  trial.Expect(out, exact, {compute, 64});
}

uint64_t RandomWord(uint64_t seed, uint64_t position, uint32_t k) {
  constexpr uint64_t kLow = 0xffffffff;
  std::array<uint64_t, 4> c = {position / 4 & kLow, position / 4 >> 32, k, 0};
  for (uint64_t round = 0; round < 10; ++round) {
    const uint64_t even = c[0] * 0xd2511f53, odd = c[2] * 0xcd9e8d57;
    const uint64_t key0 = seed + round * 0x9e3779b9, key1 = (seed >> 32) + round * 0xbb67ae85;
    c = {(odd >> 32 ^ c[1] ^ key0) & kLow, odd & kLow, (even >> 32 ^ c[3] ^ key1) & kLow,
         even & kLow};
  }
  return c[position % 4];
}

void Random(int32_t distribution, Trial& trial) {
  const bool coin = distribution == TENON_BERNOULLI;
  const TenonDtype dtype = coin ? trial.Between(TENON_BOOL, TENON_FLOAT64) : trial.AnyFloat();
  const Tensor* out = trial.Out("out", trial.AnyShape(0), dtype);
  using Pair = std::pair<double, double>;
  const Pair range = coin ? Pair{trial.Pick({0.0, 0.1, 0.5, 0.9, 1.0}), 0}
                          : trial.Pick<Pair>({{0, 1}, {-2, 2}, {1, 2}});
  const Real a = range.first, b = range.second;
  const uint64_t seed = trial.Between(1, INT64_MAX) * uint64_t{3};
  const uint64_t offset = 4 * trial.Pick<uint64_t>({0, 12345, 0x3'ffff'fffe});
  trial.Note("a ", a, ", b ", b, ", seed ", seed, ", offset ", offset);
  if (!trial.Run(&TenonKernels::random,
                 {0, distribution, out, range.first, range.second, seed, offset})) {
    return;
  }
  const auto exact = [&](int64_t i) -> Number {
    const auto w = [&](uint32_t k) { return RandomWord(seed, offset + i, k); };
    const auto u = [&](uint32_t k) {
      return dtype == TENON_FLOAT64 ? (((w(k) << 32) + w(k + 2)) >> 11) * 0x1p-53L
                                    : (w(k) >> 8) * 0x1p-24L;
    };
    if (coin) return w(0) < a * 0x1p32L ? 1 : 0;
    if (distribution == TENON_NORMAL) {
      return a + b * std::sqrt(-2 * std::log1p(-u(0))) * std::cos(2 * kPi * u(1));
    }
    const Number drawn = Rounded(Rounded(a + (b - a) * u(0), Widened(dtype)), dtype);
    return drawn == b ? a : drawn;
  };
  trial.Expect(out, exact, {Widened(dtype), distribution == TENON_NORMAL ? 128.0L : 0});
}

}  // namespace

Checks PointwiseChecks() {
  Checks checks = {
      Trials("kernel.cast", 3 * 144, Cast),
      Trials("kernel.fill", 120, Fill),
      Trials("kernel.random.uniform", 80, std::bind_front(Random, TENON_UNIFORM)),
      Trials("kernel.random.normal", 40, std::bind_front(Random, TENON_NORMAL)),
      Trials("kernel.random.bernoulli", 60, std::bind_front(Random, TENON_BERNOULLI)),
  };
  for (const Operation& op : kOperations) {
    checks.push_back(Trials(Join("kernel.elementwise.", op.name), op.traits & kWhole ? 100 : 40,
                            std::bind_front(Elementwise, op)));
  }
  return checks;
}

}  // namespace tenon::conformance
