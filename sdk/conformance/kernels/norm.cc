// The norm kernel and its backward pass: layer norm and RMS norm.
#include <cmath>

#include "sdk/conformance/kernels/reduction.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

void Norm(bool backward, TestCase& test) {
  const TenonDtype dtype = test.AnyFloat(), wide = Widened(dtype);
  const TenonDtype weight_dtype = test.Pick({dtype, wide});
  const int64_t columns = test.Pick({1, 2, 7, 64, 129, 1500});
  const int64_t rows = backward && test.OneIn(10) ? 0 : test.Pick({1, 3, columns < 99 ? 70 : 4});
  const Shape shape = {rows, columns};
  const bool centred = !test.OneIn(3);
  const double epsilon = test.Pick({0.01, 0.5});
  test.Note(centred ? "layer norm" : "RMS norm", ", epsilon ", epsilon);
  const auto optional = [&](const char* name) {
    return test.OneIn(3) ? nullptr : test.In(name, {columns}, weight_dtype, test.Uniforms(-2, 2));
  };
  const Tensor *in = test.In("in", shape, dtype, test.Uniforms(-1, 3)),
               *weight = optional("weight");
  const auto scale = [&](int64_t i) { return weight ? weight->real(i % columns) : 1; };
  Reals means(rows), rstds(rows), normal(rows * columns);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t begin = row * columns, end = begin + columns;
    Real squares = 0;
    for (int64_t i = begin; centred && i < end; ++i) means[row] += in->real(i) / columns;
    for (int64_t i = begin; i < end; ++i) squares += std::pow(in->real(i) - means[row], 2);
    rstds[row] = 1 / std::sqrt(squares / columns + epsilon);
    for (int64_t i = begin; i < end; ++i) normal[i] = (in->real(i) - means[row]) * rstds[row];
  }
  const Tolerance tolerance = SumTolerance(dtype, 1000 + 8 * columns);
  const TenonDtype kept = centred ? weight_dtype : wide;
  const Tensor* mean =
      centred ? test.Out("mean", {rows}, kept, backward ? From(means) : nullptr) : nullptr;
  const Tensor* rstd = test.Out("rstd", {rows}, kept, backward ? From(rstds) : nullptr);
  if (!backward) {
    const Tensor *bias = optional("bias"), *out = test.Out("out", shape, dtype);
    if (!test.Run(&TenonKernels::norm, {0, out, in, weight, bias, mean, rstd, epsilon})) return;
    test.Expect(mean, From(means), tolerance);
    test.Expect(rstd, From(rstds), tolerance);
    return test.Expect(
        out, [&](int64_t i) { return normal[i] * scale(i) + (bias ? bias->real(i % columns) : 0); },
        tolerance);
  }

  const Tensor* grad_out = test.In("grad_out", shape, dtype, test.Uniforms(-1, 1));
  const int wanted = rows == 0 ? 6 : test.Between(1, 7);
  const Tensor* grad_weight =
      weight && wanted & 2 ? test.Out("grad_weight", {columns}, weight_dtype) : nullptr;
  const Tensor* grad_bias = wanted & 4 ? test.Out("grad_bias", {columns}, weight_dtype) : nullptr;
  const Tensor* grad_in =
      wanted & 1 || (!grad_weight && !grad_bias) ? test.Out("grad_in", shape, dtype) : nullptr;
  if (!test.Run(&TenonKernels::norm_backward, {0, nullptr, in, weight, nullptr, mean, rstd, epsilon,
                                               grad_out, grad_in, grad_weight, grad_bias})) {
    return;
  }
  Reals weights(columns), biases(columns), level(rows), along(rows);
  for (int64_t i = 0; i < rows * columns; ++i) {
    // The gradients follow from the statistics as they were given, which may be rounded.
    rstds[i / columns] = rstd->real(i / columns);
    normal[i] = (in->real(i) - (mean ? mean->real(i / columns) : 0)) * rstds[i / columns];
    weights[i % columns] += grad_out->real(i) * normal[i];
    biases[i % columns] += grad_out->real(i);
    level[i / columns] += centred ? grad_out->real(i) * scale(i) / columns : 0;
    along[i / columns] += grad_out->real(i) * scale(i) * normal[i] / columns;
  }
  test.Expect(grad_weight, From(weights), tolerance);
  test.Expect(grad_bias, From(biases), tolerance);
  const auto exact = [&](int64_t i) {
    const int64_t row = i / columns;
    return rstds[row] * (grad_out->real(i) * scale(i) - level[row] - normal[i] * along[row]);
  };
  test.Expect(grad_in, exact, tolerance);
}

}  // namespace

Checks NormChecks() {
  return {
      KernelCheck("kernel.norm", 80, std::bind_front(Norm, false)),
      KernelCheck("kernel.norm_backward", 80, std::bind_front(Norm, true)),
  };
}

}  // namespace tenon::conformance
