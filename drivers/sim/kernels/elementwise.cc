// Kernels whose every element stands alone.
#include <cmath>
#include <numbers>

#include "drivers/common/philox.h"
#include "drivers/sim/kernels/kernels.h"

namespace tenon::sim {
namespace {

// Elements of `view` as they are after a conversion to `dtype`.
template <typename T>
std::vector<T> ReadAs(TenonDtype dtype, const View& view, int64_t begin, int64_t length) {
  if (view.dtype == dtype) return view.Read<T>(begin, length);
  std::vector<std::byte> bytes(length * ElementSize(dtype));
  const View converted = View::Dense(bytes.data(), dtype, length);
  WithComputeType(view.dtype, [&]<typename S>(S) { converted.Write(view.Read<S>(begin, length)); });
  return converted.Read<T>();
}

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

template <typename T>
T Draw(const TenonRandom& random, uint64_t position) {
  const auto word = [&](uint32_t k) -> uint64_t {
    const auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
    return drivers::Philox({low(position / 4), low(position / 4 >> 32), k, 0},
                           {low(random.seed), low(random.seed >> 32)})[position % 4];
  };
  const auto unit = [&](uint32_t k) -> T {
    if (sizeof(T) == sizeof(float)) return (word(k) >> 8) * 0x1p-24;
    return ((word(k) << 32 | word(k + 2)) >> 11) * 0x1p-53;
  };
  const T a = random.a, b = random.b;
  if (random.distribution == TENON_BERNOULLI) return word(0) < random.a * 0x1p32 ? 1 : 0;
  if (random.distribution == TENON_UNIFORM) return a + (b - a) * unit(0);
  return a +
         b * std::sqrt(-2 * std::log(1 - unit(0))) * std::cos(2 * std::numbers::pi_v<T> * unit(1));
}

}  // namespace

TenonStatus Cast(TenonContext* context, const TenonLaunch* launch, const TenonCast* args) {
  Kernel kernel(context, launch);
  const View out = kernel.Out(args->out), in = kernel.In(args->in, out.shape);
  return kernel.Run([=] {
    InPieces(out.count(), [&](int64_t begin, int64_t length) {
      if (in.dtype == out.dtype) return out.WriteBytes(in.ReadBytes(begin, length), begin);
      WithComputeType(in.dtype,
                      [&]<typename T>(T) { out.Write(in.Read<T>(begin, length), begin); });
    });
  });
}

TenonStatus Fill(TenonContext* context, const TenonLaunch* launch, const TenonFill* args) {
  Kernel kernel(context, launch);
  const View out = kernel.Out(args->out);
  const View start = kernel.Constant(args->start, out.shape),
             step = kernel.Constant(args->step, {});
  return kernel.Run([=] {
    WithComputeType(std::max(start.dtype, step.dtype), [&]<typename T>(T) {
      InPieces(out.count(), [&](int64_t begin, int64_t length) {
        std::vector<T> values = start.Read<T>(begin, length);
        for (const T stride : step.Read<T>()) {
          for (int64_t i = 0; i < length; ++i) {
            values[i] = Add(values[i], Multiply(static_cast<T>(begin + i), stride));
          }
        }
        out.Write(values, begin);
      });
    });
  });
}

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
      InPieces(out.count(), [&](int64_t begin, int64_t length) {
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

TenonStatus Random(TenonContext* context, const TenonLaunch* launch, const TenonRandom* args) {
  Kernel kernel(context, launch);
  const View out = kernel.Out(args->out);
  Require(args->offset % 4 == 0, "A random offset must be a multiple of 4.");
  if (args->distribution != TENON_BERNOULLI && !IsFloating(out.dtype)) return TENON_DECLINED;
  return kernel.Run([out, random = *args] {
    const auto rounded = [&](double value) {
      return ReadAs<double>(out.dtype, View::Dense(&value, TENON_FLOAT64, 1), 0, 1)[0];
    };
    InPieces(out.count(), [&](int64_t begin, int64_t length) {
      std::vector<double> values(length);
      for (int64_t i = 0; i < length; ++i) {
        const uint64_t position = random.offset + begin + i;
        values[i] = out.dtype == TENON_FLOAT64 ? Draw<double>(random, position)
                                               : Draw<float>(random, position);
      }
      if (random.distribution == TENON_UNIFORM) {
        values =
            ReadAs<double>(out.dtype, View::Dense(values.data(), TENON_FLOAT64, length), 0, length);
        std::ranges::replace(values, rounded(random.b), random.a);
      }
      out.Write(values, begin);
    });
  });
}

}  // namespace tenon::sim
