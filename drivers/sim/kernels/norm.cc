// Layer norm and RMS norm.
#include <cmath>
#include <numeric>

#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {
namespace {

double Mean(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / values.size();
}

}  // namespace

TenonStatus Norm(TenonContext* context, const TenonLaunch* launch, const TenonNorm* args) {
  Kernel kernel(context, launch);
  const View in = kernel.In(args->in), out = kernel.Out(args->out, in.shape);
  Require(in.shape.size() == 2, "A norm takes a matrix.");
  const Dims rows = {in.shape[0]}, columns = {in.shape[1]};
  const View weight = kernel.In(args->weight, columns), bias = kernel.In(args->bias, columns);
  const View mean = kernel.Out(args->mean, rows), rstd = kernel.Out(args->rstd, rows);
  return kernel.Run([=, epsilon = args->epsilon] {
    const std::vector<double> w = weight.Read(), b = bias.Read();
    ForEachRow(in, [&](int64_t begin, int64_t length) {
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
  const Dims rows = {in.shape[0]}, columns = {in.shape[1]};
  const View weight = kernel.In(args->weight, columns),
             grad_in = kernel.Out(args->grad_in, in.shape);
  const View mean = kernel.In(args->mean, rows), rstd = kernel.In(args->rstd, rows);
  const View grad_weight = kernel.Out(args->grad_weight, columns);
  const View grad_bias = kernel.Out(args->grad_bias, columns);
  return kernel.Run([=] {
    const std::vector<double> w = weight.Read(), centres = mean.Read(), scales = rstd.Read();
    std::vector<double> weight_sums(columns[0]), bias_sums(columns[0]);
    ForEachRow(in, [&](int64_t begin, int64_t length) {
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
