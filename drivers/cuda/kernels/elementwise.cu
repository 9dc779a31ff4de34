#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/grid.cuh"
#include "drivers/cuda/kernels/support/layout.cuh"
#include "drivers/cuda/kernels/support/mapping.h"

namespace tenon::cuda {
namespace {

template <typename T>
TENON_INLINE T Sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

// `op` is known to IsDefined.
template <typename T>
TENON_INLINE T Apply(int op, T x, T y, T z, T alpha) {
  // clang-format off
  if constexpr (std::is_integral_v<T>) {
    switch (op) {
      case TENON_NEG: return Times<T>(x, -1);
      case TENON_ABS: return Times<T>(x, x < 0 ? -1 : 1);
      case TENON_NOT: return ~x;
      case TENON_AND: return x & y;
      case TENON_OR: return x | y;
      case TENON_XOR: return x ^ y;
      default: break;
    }
  } else {
    constexpr T kHalf = 0.5, kRootHalf = 0.70710678118654752440, kCubic = 0.044715;
    constexpr T kRootTwoOverPi = 0.79788456080286535588;
    switch (op) {
      case TENON_NEG: return -x;
      case TENON_ABS: return std::abs(x);
      case TENON_RECIPROCAL: return 1 / x;
      case TENON_SQRT: return std::sqrt(x);
      case TENON_RSQRT: return 1 / std::sqrt(x);
      case TENON_EXP: return std::exp(x);
      case TENON_LOG: return std::log(x);
      case TENON_SIN: return std::sin(x);
      case TENON_COS: return std::cos(x);
      case TENON_TANH: return std::tanh(x);
      case TENON_SIGMOID: return Sigmoid(x);
      case TENON_SILU: return x / (1 + std::exp(-x));
      case TENON_GELU: return kHalf * x * (1 + std::erf(x * kRootHalf));
      case TENON_GELU_TANH:
        return kHalf * x * (1 + std::tanh(kRootTwoOverPi * (x + kCubic * x * x * x)));
      case TENON_DIV: return x / y;
      case TENON_POW: return y == 2 ? x * x : std::pow(x, y);
      case TENON_TANH_BACKWARD: return x * (1 - y * y);
      case TENON_SIGMOID_BACKWARD: return x * (1 - y) * y;
      case TENON_SILU_BACKWARD: {
        const T gate = Sigmoid(y);
        return x * gate * (1 + y * (1 - gate));
      }
      case TENON_GELU_BACKWARD:
        return x * kHalf *
               (1 + std::erf(y * kRootHalf) + y * kRootTwoOverPi * std::exp(-kHalf * y * y));
      case TENON_GELU_TANH_BACKWARD: {
        const T bend = std::tanh(kRootTwoOverPi * (y + kCubic * y * y * y));
        return x * kHalf *
               (1 + bend + y * (1 - bend * bend) * kRootTwoOverPi * (1 + 3 * kCubic * y * y));
      }
      // The second form is the exact one near z = 1.
      case TENON_LERP: return std::abs(z) < kHalf ? x + z * (y - x) : y - (y - x) * (1 - z);
      case TENON_ADDCDIV: return x + alpha * y / z;
      default: break;
    }
  }
  switch (op) {
    case TENON_ADD: return Plus(x, Times(alpha, y));
    case TENON_MUL: return Times(x, y);
    case TENON_MAXIMUM: return Larger(x, y);
    case TENON_MINIMUM: return Smaller(x, y);
    case TENON_EQ: return x == y;
    case TENON_NE: return x != y;
    case TENON_LT: return x < y;
    case TENON_LE: return x <= y;
    case TENON_WHERE: return x != 0 ? y : z;
    case TENON_ADDCMUL: return Plus(x, Times(Times(alpha, y), z));
    default: return x;
  }
  // clang-format on
}

template <typename T>
TENON_OUT_OF_LINE T ApplyAnyOp(int op, T x, T y, T z, T alpha) {
  return Apply(op, x, y, z, alpha);
}

bool IsDefined(int op, TenonDtype compute) {
  const auto among = [op](std::initializer_list<int> ops) {
    return std::find(ops.begin(), ops.end(), op) != ops.end();
  };
  if (IsComplex(compute) || IsHalf(compute) || op < TENON_NEG || op > TENON_ADDCDIV) return false;
  if (among({TENON_NOT, TENON_AND, TENON_OR, TENON_XOR})) return !IsFloating(compute);
  return IsFloating(compute) ||
         among({TENON_NEG, TENON_ABS, TENON_ADD, TENON_MUL, TENON_MAXIMUM, TENON_MINIMUM, TENON_EQ,
                TENON_NE, TENON_LT, TENON_LE, TENON_WHERE, TENON_ADDCMUL});
}

template <typename T>
struct Map {
  TENON_INLINE Pack<T> Operand(int k, int64_t offset, int64_t room) const {
    if (!in[k]) return Pack<T>::Of(constants[k]);
    const StridedSpan span = in[k].From(offset);
    if constexpr (std::is_integral_v<T>) {
      return {compute == TENON_BOOL ? span.Get<bool>() : Wrapped(span.Get<T>(), compute)};
    } else {
      return span.Read<T>(0, room);
    }
  }

  TENON_INLINE void operator()(int64_t number) const {
    int64_t room;
    const Offsets<4> at = layout.Find(number, kLanes<T>, room);
    Pack<T> x = Operand(0, at[1], room);
    const Pack<T> y = Operand(1, at[2], room), z = Operand(2, at[3], room);
    // What a training step spends its time in is compiled in place, lane by lane.
#define TENON_IN_PLACE(name)                                       \
  case name:                                                       \
    TENON_LANES(i, T) x[i] = Apply(name, x[i], y[i], z[i], alpha); \
    break;
    switch (kLanes<T> > 1 ? op : -1) {
      case kIdentity:
        break;
        TENON_IN_PLACE(TENON_ADD)
        TENON_IN_PLACE(TENON_MUL)
        TENON_IN_PLACE(TENON_DIV)
        TENON_IN_PLACE(TENON_NEG)
        TENON_IN_PLACE(TENON_SILU)
        TENON_IN_PLACE(TENON_SILU_BACKWARD)
        TENON_IN_PLACE(TENON_GELU)
        TENON_IN_PLACE(TENON_GELU_BACKWARD)
        TENON_IN_PLACE(TENON_GELU_TANH)
        TENON_IN_PLACE(TENON_GELU_TANH_BACKWARD)
      default:
        TENON_LANES(i, T) x[i] = ApplyAnyOp(op, x[i], y[i], z[i], alpha);
    }
#undef TENON_IN_PLACE
    if constexpr (std::is_integral_v<T>) {
      x[0] = Wrapped(op == TENON_NOT && compute == TENON_BOOL ? x[0] & 1 : x[0], compute);
    }
    out.From(at[0]).Write(0, room, x);
  }

  Layout<4> layout;
  StridedSpan out, in[3];
  T constants[3], alpha;
  int op;
  TenonDtype compute;
};

template <typename T>
void MapIn(Call& call, const Mapping& mapping) {
  const auto& in = mapping.in;
  Map<T> map{
      .layout = Layout<4>::Of(
          mapping.out.shape, {&mapping.out.strides, &in[0].strides, &in[1].strides, &in[2].strides},
          Order::kByMemory),
      .alpha = ValueOf<T>(mapping.alpha, mapping.compute),
      .op = mapping.op,
      .compute = mapping.compute};
  map.out = StridedSpan::Of(mapping.out, map.layout.strides[0][0]);
  for (int k = 0; k < 3; ++k) {
    map.in[k] = StridedSpan::Of(in[k], map.layout.strides[0][k + 1]);
    map.constants[k] = ValueOf<T>(mapping.constants[k], mapping.compute);
  }
  ForEach(call, map.layout.Count(kLanes<T>), map);
}

}  // namespace

void RunMapping(Call& call, const Mapping& mapping) {
  TENON_IN_REAL(mapping.compute, MapIn, call, mapping);
}

void AddTo(Call& call, const Tensor& out, const Tensor& term) {
  RunMapping(call, {.op = TENON_ADD, .compute = Widened(out.dtype), .out = out, .in = {out, term}});
}

void DivideBy(Call& call, const Tensor& out, double divisor) {
  const TenonScalar by{.dtype = TENON_FLOAT64, .real = divisor};
  RunMapping(call, {TENON_DIV, Widened(out.dtype), out, {out}, {nullptr, &by}});
}

bool Elementwise(Call& call, const TenonElementwise& args) {
  Mapping mapping{.op = args.op, .compute = args.compute, .out = args.out, .alpha = args.alpha};
  const auto is_complex = [](const auto* value) {
    return value != nullptr && IsComplex(value->dtype);
  };
  if (!IsDefined(args.op, args.compute) || is_complex(args.out) || is_complex(args.alpha)) {
    return false;
  }
  const std::array operands = {args.x, args.y, args.z};
  for (int k = 0; k < 3 && operands[k] != nullptr; ++k) {
    if (is_complex(operands[k]->tensor) || is_complex(operands[k]->constant)) return false;
    mapping.in[k] = operands[k]->tensor;
    mapping.constants[k] = operands[k]->constant;
  }
  RunMapping(call, mapping);
  return true;
}

}  // namespace tenon::cuda
