#include <algorithm>
#include <tuple>

#include "portable/general/map.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {
namespace {

// Null where the ABI gives the operation no meaning for that kind of number.
struct Formulas {
  int32_t op;
  const char *floating, *whole;
  // With the parts of x as x and xi, and so on. A comparison has only the first.
  const char *real = nullptr, *imaginary = nullptr;
};

constexpr Formulas kFormulas[] = {
    {TENON_NEG, "-x", "negative(x)", "-x", "-xi"},
    {TENON_ABS, "fabs(x)", "magnitude(x)"},
    {TENON_RECIPROCAL, "1 / x"},
    {TENON_SQRT, "sqrt(x)"},
    {TENON_RSQRT, "1 / sqrt(x)"},
    {TENON_EXP, "exponential(x)"},
    {TENON_LOG, "log(x)"},
    {TENON_SIN, "sin(x)"},
    {TENON_COS, "cos(x)"},
    {TENON_TANH, "hyperbolic_tangent(x)"},
    {TENON_SIGMOID, "sigmoid(x)"},
    {TENON_SILU, "x * sigmoid(x)"},
    {TENON_GELU, "x * normal_cdf(x)"},
    {TENON_GELU_TANH, "x * tanh_gate(x)"},
    {TENON_NOT, nullptr, "compute == DT_BOOL ? !x : ~x"},
    {TENON_ADD, "x + alpha * y", "(T)(x + (u64)alpha * y)", "x + (alpha * y - alphai * yi)",
     "xi + (alpha * yi + alphai * y)"},
    {TENON_MUL, "x * y", "(T)((u64)x * y)", "x * y - xi * yi", "x * yi + xi * y"},
    {TENON_DIV, "x / y"},
    {TENON_POW, "pow(x, y)"},
    {TENON_MAXIMUM, "maximum(x, y)", "maximum(x, y)"},
    {TENON_MINIMUM, "minimum(x, y)", "minimum(x, y)"},
    {TENON_EQ, "x == y", "x == y", "x == y && xi == yi"},
    {TENON_NE, "x != y", "x != y", "x != y || xi != yi"},
    {TENON_LT, "x < y", "x < y"},
    {TENON_LE, "x <= y", "x <= y"},
    {TENON_AND, nullptr, "x & y"},
    {TENON_OR, nullptr, "x | y"},
    {TENON_XOR, nullptr, "x ^ y"},
    {TENON_TANH_BACKWARD, "x * (1 - y * y)"},
    {TENON_SIGMOID_BACKWARD, "x * (1 - y) * y"},
    {TENON_SILU_BACKWARD, "x * sigmoid(y) * (1 + y * (1 - sigmoid(y)))"},
    {TENON_GELU_BACKWARD, "x * (normal_cdf(y) + y * normal_pdf(y))"},
    {TENON_GELU_TANH_BACKWARD, "x * (tanh_gate(y) + y * tanh_gate_slope(y))"},
    {TENON_WHERE, "x != 0 ? y : z", "x != 0 ? y : z", "x != 0 || xi != 0 ? y : z",
     "x != 0 || xi != 0 ? yi : zi"},
    {TENON_LERP, "interpolate(x, y, z)"},
    {TENON_ADDCMUL, "x + alpha * y * z", "(T)(x + (u64)alpha * y * z)"},
    {TENON_ADDCDIV, "x + alpha * y / z"},
};

}  // namespace

void Elementwise(Call& call, const TenonElementwise& args) {
  const Formulas* formulas = std::ranges::find(kFormulas, args.op, &Formulas::op);
  DeclineUnless(formulas != std::end(kFormulas));
  const View out = args.out;
  const bool complex = drivers::IsComplex(args.compute), split = drivers::IsComplex(out.dtype);
  constexpr TenonScalar kOne = {sizeof(TenonScalar), TENON_INT64, 1, 1};
  const TenonOperand alpha = {.constant = args.alpha != nullptr ? args.alpha : &kOne};
  Operands operands;
  operands.reserve(5);
  operands.push_back(Ref("out", split ? out.Part(0) : out));
  for (const auto& [name, other_name, given] :
       {std::tuple("x", "xi", args.x), std::tuple("y", "yi", args.y), std::tuple("z", "zi", args.z),
        std::tuple("alpha", "alphai", &alpha)}) {
    if (given == nullptr) continue;
    const View view = given->tensor;
    const bool has_parts = complex && drivers::IsComplex(view.dtype);
    operands.push_back(view ? In(name, has_parts ? view.Part(0) : view)
                            : Number(name, *given->constant));
    if (!complex) continue;
    operands.push_back(
        InOr(other_name, has_parts ? view.Part(1) : View(), view ? 0 : given->constant->imaginary));
  }
  if (!complex) {
    const char* formula = drivers::IsFloating(args.compute) ? formulas->floating : formulas->whole;
    DeclineUnless(formula != nullptr && !split);
    // GPT-2's GELU takes a cube, for which pow is many times as slow.
    if (args.op == TENON_POW && args.y->constant != nullptr && args.y->constant->real == 3)
      formula = "x * x * x";
    return Map(call, args.compute, out.shape, Formula(formula), operands);
  }
  DeclineUnless(formulas->real != nullptr && split == (formulas->imaginary != nullptr));
  Code code = Formula(formulas->real);
  if (split) code.statements.append(" put(out, 1, ").append(formulas->imaginary).append(");");
  Map(call, Wide(args.compute), out.shape, code, operands);
}

}  // namespace tenon::portable
