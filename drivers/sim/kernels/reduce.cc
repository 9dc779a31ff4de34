#include <cmath>

#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {
namespace {

// Reduces `length` elements from `begin` into element begin / length of `out`.
template <typename T>
void ReduceRow(int op, double p, const View& in, int64_t begin, int64_t length, const View& out) {
  const auto each = [&](const auto& visit) {
    ForEachChunk(length, [&](int64_t at, int64_t count) {
      for (const T value : in.Read<T>(begin + at, count)) visit(value);
    });
  };
  const auto write = [&](auto result) { out.Write(std::vector{result}, begin / length); };
  if (op == TENON_REDUCE_SUM || op == TENON_REDUCE_MEAN) {
    T sum = 0;
    each([&](T value) { sum = Add(sum, value); });
    write(op == TENON_REDUCE_SUM ? sum : sum / static_cast<T>(length));
  } else if (op == TENON_REDUCE_ANY || op == TENON_REDUCE_ALL) {
    int64_t set = 0;
    each([&](T value) { set += value != T(0); });
    write(int64_t{op == TENON_REDUCE_ANY ? set > 0 : set == length});
  } else if (op == TENON_REDUCE_NORM) {
    double sum = 0;
    each([&](T value) { sum += p == 2 ? std::norm(value) : std::pow(std::abs(value), p); });
    write(std::pow(sum, 1 / p));
  } else if constexpr (std::is_arithmetic_v<T>) {
    T best = 0;
    int64_t place = 0, seen = 0;
    each([&](T value) {
      const bool better =
          std::isnan(value) || (op == TENON_REDUCE_MIN ? value < best : value > best);
      if (seen == 0 || (better && !std::isnan(best))) best = value, place = seen;
      ++seen;
    });
    op == TENON_REDUCE_ARGMAX ? write(place) : write(best);
  }
}

}  // namespace

TenonStatus Reduce(TenonContext* context, const TenonLaunch* launch, const TenonReduce* args) {
  Kernel kernel(context, launch);
  const View out = kernel.Out(args->out);
  View in = kernel.In(args->in);
  Require(in.shape.size() == out.shape.size() && in.count() > 0,
          "A reduction's shapes do not fit.");
  const int op = args->op;
  const bool ordered =
      op == TENON_REDUCE_MAX || op == TENON_REDUCE_MIN || op == TENON_REDUCE_ARGMAX;
  if (ordered ? IsComplex(in.dtype) : op == TENON_REDUCE_MEAN && IsIntegral(in.dtype)) {
    return TENON_DECLINED;
  }
  int kept = 0;  // The reduced dimensions go last, in their order.
  for (const int64_t size : out.shape) {
    Require(size == 1 || size == in.shape[kept], "A reduction's shapes do not fit.");
    if (size == 1) {
      in = in.WithLast(kept);
    } else {
      ++kept;
    }
  }
  return kernel.Run([=, p = args->p] {
    const int64_t length = in.count() / out.count();
    WithSumType(in.dtype, [&]<typename T>(T) {
      for (int64_t row = 0; row < out.count(); ++row)
        ReduceRow<T>(op, p, in, row * length, length, out);
    });
  });
}

}  // namespace tenon::sim
