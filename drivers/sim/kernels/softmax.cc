#include <cmath>
#include <numeric>

#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {

TenonStatus Softmax(TenonContext* context, const TenonLaunch* launch, const TenonSoftmax* args) {
  Kernel kernel(context, launch);
  const View whole = kernel.Out(args->out);
  const View out = whole.WithLast(args->dim),
             in = kernel.In(args->in, whole.shape).WithLast(args->dim);
  return kernel.Run([=, logarithm = args->logarithm != 0] {
    ForEachRow(out, [&](int64_t begin, int64_t length) {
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
    ForEachRow(out, [&](int64_t begin, int64_t length) {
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

}  // namespace tenon::sim
