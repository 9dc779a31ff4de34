#include <cmath>
#include <numbers>
#include <utility>

#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {
namespace {

template <typename T>
T Sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

// GELU is x * Gate(x). Each pair is the gate and its derivative.
template <typename T>
std::pair<T, T> NormalGate(T x) {
  constexpr T kRootHalf = std::numbers::sqrt2 / 2;
  return {std::erfc(-x * kRootHalf) / 2,
          std::exp(-x * x / 2) * std::numbers::inv_sqrtpi_v<T> * kRootHalf};
}
template <typename T>
std::pair<T, T> TanhGate(T x) {
  constexpr T kScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kCubic = 0.044715;
  const T tanh = std::tanh(kScale * (x + kCubic * x * x * x));
  return {(1 + tanh) / 2, (1 - tanh * tanh) * kScale * (1 + 3 * kCubic * x * x) / 2};
}
template <typename T>
T GateSlope(T x, std::pair<T, T> gate) {
  return gate.first + x * gate.second;
}

template <typename T>
struct Operation {
  int operands = 0;
  T (*apply)(T x, T y, T z, T alpha) = nullptr;
};

// Empty where `op` has no meaning for T.
template <typename T>
Operation<T> FindOperation(int op, bool boolean) {
#define OPERATION(name, operands, formula)                                               \
  if (op == TENON_##name) {                                                              \
    return {operands, [](T x, [[maybe_unused]] T y, [[maybe_unused]] T z,                \
                         [[maybe_unused]] T alpha) { return static_cast<T>(formula); }}; \
  }
  if constexpr (std::is_integral_v<T>) {
    if (boolean) OPERATION(NOT, 1, x == 0)
    OPERATION(NOT, 1, ~x)
    OPERATION(AND, 2, x & y)
    OPERATION(OR, 2, x | y)
    OPERATION(XOR, 2, x ^ y)
    OPERATION(NEG, 1, Multiply<T>(x, -1))
    OPERATION(ABS, 1, Multiply<T>(x, x < 0 ? -1 : 1))
  } else {
    OPERATION(NEG, 1, -x)
    OPERATION(ABS, 1, std::abs(x))
    OPERATION(RECIPROCAL, 1, T(1) / x)
    OPERATION(DIV, 2, x / y)
    OPERATION(ADDCDIV, 3, x + alpha * y / z)
    // The second form is the exact one near z = 1.
    OPERATION(LERP, 3, std::abs(z) < 0.5 ? x + z * (y - x) : y - (y - x) * (T(1) - z))
  }
  if constexpr (std::is_floating_point_v<T>) {
    OPERATION(SQRT, 1, std::sqrt(x))
    OPERATION(RSQRT, 1, 1 / std::sqrt(x))
    OPERATION(EXP, 1, std::exp(x))
    OPERATION(LOG, 1, std::log(x))
    OPERATION(SIN, 1, std::sin(x))
    OPERATION(COS, 1, std::cos(x))
    OPERATION(TANH, 1, std::tanh(x))
    OPERATION(SIGMOID, 1, Sigmoid(x))
    OPERATION(SILU, 1, x * Sigmoid(x))
    OPERATION(GELU, 1, x * NormalGate(x).first)
    OPERATION(GELU_TANH, 1, x * TanhGate(x).first)
    OPERATION(POW, 2, std::pow(x, y))
    OPERATION(TANH_BACKWARD, 2, x * (1 - y * y))
    OPERATION(SIGMOID_BACKWARD, 2, x * (1 - y) * y)
    OPERATION(SILU_BACKWARD, 2, x * Sigmoid(y) * (1 + y * (1 - Sigmoid(y))))
    OPERATION(GELU_BACKWARD, 2, x * GateSlope(y, NormalGate(y)))
    OPERATION(GELU_TANH_BACKWARD, 2, x * GateSlope(y, TanhGate(y)))
  }
  if constexpr (std::is_arithmetic_v<T>) {
    OPERATION(MAXIMUM, 2, Maximum(x, y))
    OPERATION(MINIMUM, 2, Minimum(x, y))
    OPERATION(LT, 2, x < y)
    OPERATION(LE, 2, x <= y)
  }
  OPERATION(ADD, 2, Add(x, Multiply(alpha, y)))
  OPERATION(MUL, 2, Multiply(x, y))
  OPERATION(EQ, 2, x == y)
  OPERATION(NE, 2, x != y)
  OPERATION(WHERE, 3, x != T(0) ? y : z)
  OPERATION(ADDCMUL, 3, Add(x, Multiply(Multiply(alpha, y), z)))
#undef OPERATION
  return {};
}

}  // namespace

TenonStatus Elementwise(TenonContext* context, const TenonLaunch* launch,
                        const TenonElementwise* args) {
  Kernel kernel(context, launch);
  const TenonDtype compute = args->compute;
  Require(!drivers::IsHalf(compute), "Nothing is computed in 16 bits.");
  const View out = kernel.Out(args->out), alpha = kernel.Constant(args->alpha, {});
  std::vector<View> operands;
  for (const TenonOperand* operand : {args->x, args->y, args->z}) {
    if (operand != nullptr) operands.push_back(kernel.Operand(operand, out.shape));
  }
  TenonStatus status = TENON_DECLINED;
  WithComputeType(compute, [&]<typename T>(T) {
    const Operation<T> operation = FindOperation<T>(args->op, compute == TENON_BOOL);
    if (operation.apply == nullptr) return;
    Require(std::ssize(operands) == operation.operands, "Operation ", args->op, " takes ",
            operation.operands, " operands.");
    status = kernel.Run([=] {
      const T scale = alpha ? ReadAs<T>(compute, alpha, 0, 1)[0] : T(1);
      ForEachChunk(out.count(), [&](int64_t begin, int64_t length) {
        std::vector<std::vector<T>> in;
        in.reserve(operands.size());
        for (const View& operand : operands)
          in.push_back(ReadAs<T>(compute, operand, begin, length));
        std::vector<T>&x = in[0], &y = in[in.size() / 2], &z = in.back();
        for (int64_t i = 0; i < length; ++i) x[i] = operation.apply(x[i], y[i], z[i], scale);
        if constexpr (std::is_integral_v<T>) {  // Narrower integers wrap before they are widened.
          x = ReadAs<T>(compute, View::Dense(x.data(), TENON_INT64, length), 0, length);
        }
        out.Write(x, begin);
      });
    });
  });
  return status;
}

}  // namespace tenon::sim
