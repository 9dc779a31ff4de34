// Kernels that combine the elements of a row.
#include <cmath>
#include <numeric>

#include "drivers/sim/kernels/kernels.h"

namespace tenon::sim {
namespace {

// Calls body(begin, length) for each row along the last dimension.
void ByRows(const View& view, const std::function<void(int64_t, int64_t)>& body) {
  for (int64_t begin = 0; begin < view.count(); begin += view.shape.back()) {
    body(begin, view.shape.back());
  }
}

double Mean(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / values.size();
}

// Reduces `length` elements from `begin` into element begin / length of `out`.
template <typename T>
void ReduceRow(int op, double p, const View& in, int64_t begin, int64_t length, const View& out) {
  const auto each = [&](const auto& visit) {
    InPieces(length, [&](int64_t at, int64_t count) {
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

// Sums are kept in double, so that their order does not matter.
template <typename Body>
void WithSumType(TenonDtype dtype, const Body& body) {
  if (IsIntegral(dtype)) return body(int64_t{});
  IsComplex(dtype) ? body(Complex{}) : body(double{});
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

TenonStatus Scan(TenonContext* context, const TenonLaunch* launch, const TenonScan* args) {
  Kernel kernel(context, launch);
  const View whole = kernel.Out(args->out);
  const View out = whole.WithLast(args->dim),
             in = kernel.In(args->in, whole.shape).WithLast(args->dim);
  return kernel.Run([=] {
    WithSumType(in.dtype, [&]<typename T>(T) {
      ByRows(out, [&](int64_t begin, int64_t length) {
        T sum = 0;
        InPieces(length, [&](int64_t at, int64_t count) {
          std::vector<T> values = in.Read<T>(begin + at, count);
          for (T& value : values) value = sum = Add(sum, value);
          out.Write(values, begin + at);
        });
      });
    });
  });
}

TenonStatus Softmax(TenonContext* context, const TenonLaunch* launch, const TenonSoftmax* args) {
  Kernel kernel(context, launch);
  const View whole = kernel.Out(args->out);
  const View out = whole.WithLast(args->dim),
             in = kernel.In(args->in, whole.shape).WithLast(args->dim);
  return kernel.Run([=, logarithm = args->logarithm != 0] {
    ByRows(out, [&](int64_t begin, int64_t length) {
      std::vector<double> row = in.Read<double>(begin, length);
      const double largest = std::accumulate(row.begin(), row.end(), row[0], Maximum<double>);
      double sum = 0;
      for (const double x : row) sum += std::exp(x - largest);
      const double log_sum = std::log(sum);
      for (double& x : row) x = logarithm ? x - largest - log_sum : std::exp(x - largest) / sum;
      out.Write(row, begin);
    });
  });
}

TenonStatus SoftmaxBackward(TenonContext* context, const TenonLaunch* launch,
                            const TenonSoftmax* args) {
  Kernel kernel(context, launch);
  const View whole = kernel.Out(args->grad_in), grad_in = whole.WithLast(args->dim);
  const View out = kernel.In(args->out, whole.shape).WithLast(args->dim);
  const View grad_out = kernel.In(args->grad_out, whole.shape).WithLast(args->dim);
  return kernel.Run([=, logarithm = args->logarithm != 0] {
    ByRows(out, [&](int64_t begin, int64_t length) {
      const std::vector<double> y = out.Read<double>(begin, length);
      std::vector<double> grad = grad_out.Read<double>(begin, length);
      double sum = 0;
      for (int64_t i = 0; i < length; ++i) sum += logarithm ? grad[i] : grad[i] * y[i];
      for (int64_t i = 0; i < length; ++i) {
        grad[i] = logarithm ? grad[i] - std::exp(y[i]) * sum : (grad[i] - sum) * y[i];
      }
      grad_in.Write(grad, begin);
    });
  });
}

TenonStatus Norm(TenonContext* context, const TenonLaunch* launch, const TenonNorm* args) {
  Kernel kernel(context, launch);
  const View in = kernel.In(args->in), out = kernel.Out(args->out, in.shape);
  Require(in.shape.size() == 2, "A norm takes a matrix.");
  const Shape rows = {in.shape[0]}, columns = {in.shape[1]};
  const View weight = kernel.In(args->weight, columns), bias = kernel.In(args->bias, columns);
  const View mean = kernel.Out(args->mean, rows), rstd = kernel.Out(args->rstd, rows);
  return kernel.Run([=, epsilon = args->epsilon] {
    const std::vector<double> w = weight.Read(), b = bias.Read();
    ByRows(in, [&](int64_t begin, int64_t length) {
      std::vector<double> row = in.Read<double>(begin, length);
      const double centre = mean ? Mean(row) : 0;
      double squares = 0;
      for (const double x : row) squares += (x - centre) * (x - centre);
      const double scale = 1 / std::sqrt(squares / length + epsilon);
      for (int64_t c = 0; c < length; ++c) {
        row[c] = (row[c] - centre) * scale * (weight ? w[c] : 1) + (bias ? b[c] : 0);
      }
      out.Write(row, begin);
      mean.Write(std::vector{centre}, begin / length);
      rstd.Write(std::vector{scale}, begin / length);
    });
  });
}

TenonStatus NormBackward(TenonContext* context, const TenonLaunch* launch, const TenonNorm* args) {
  Kernel kernel(context, launch);
  const View in = kernel.In(args->in), grad_out = kernel.In(args->grad_out, in.shape);
  Require(in.shape.size() == 2, "A norm takes a matrix.");
  const Shape rows = {in.shape[0]}, columns = {in.shape[1]};
  const View weight = kernel.In(args->weight, columns),
             grad_in = kernel.Out(args->grad_in, in.shape);
  const View mean = kernel.In(args->mean, rows), rstd = kernel.In(args->rstd, rows);
  const View grad_weight = kernel.Out(args->grad_weight, columns);
  const View grad_bias = kernel.Out(args->grad_bias, columns);
  return kernel.Run([=] {
    const std::vector<double> w = weight.Read(), centres = mean.Read(), scales = rstd.Read();
    std::vector<double> weight_sums(columns[0]), bias_sums(columns[0]);
    ByRows(in, [&](int64_t begin, int64_t length) {
      const double centre = mean ? centres[begin / length] : 0, scale = scales[begin / length];
      std::vector<double> x = in.Read<double>(begin, length),
                          grad = grad_out.Read<double>(begin, length);
      double along_x = 0;
      for (int64_t c = 0; c < length; ++c) {
        x[c] = (x[c] - centre) * scale;
        weight_sums[c] += grad[c] * x[c];
        bias_sums[c] += grad[c];
        grad[c] *= weight ? w[c] : 1;
        along_x += grad[c] * x[c] / length;
      }
      const double along_mean = mean ? Mean(grad) : 0;
      for (int64_t c = 0; c < length; ++c)
        grad[c] = scale * (grad[c] - along_mean - x[c] * along_x);
      grad_in.Write(grad, begin);
    });
    grad_weight.Write(weight_sums);
    grad_bias.Write(bias_sums);
  });
}

}  // namespace tenon::sim
