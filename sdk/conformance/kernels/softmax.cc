// The softmax kernel and its backward pass, plain and logarithmic.
#include <cmath>

#include "sdk/conformance/kernels/reduction.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

void Softmax(bool backward, TestCase& test) {
  const TenonDtype dtype = test.AnyFloat(), out_dtype = test.Pick({dtype, Widened(dtype)});
  const Shape shape = test.AnyShape(1);
  const int dim = test.Between(0, std::ssize(shape) - 1), logarithm = test.Between(0, 1);
  const std::vector<Shape> lines = Lines(shape, dim);
  test.Note("dim ", dim, ", logarithm ", logarithm);
  // exp overflows float32 past 88.
  const Real centre = test.Pick({0, 0, 100, -100});
  Values values = test.Uniforms(centre - 4, centre + 4);
  if (!backward && test.OneIn(3)) values = test.WithSpecials(values, 5, {-INFINITY});
  const Tensor* in = test.In("in", shape, dtype, values);
  Reals exact(Count(shape));
  for (const Shape& line : lines) {
    Real total = 0;
    for (const int64_t i : line) total += std::exp(in->real(i));
    for (const int64_t i : line) {
      exact[i] = logarithm ? in->real(i) - std::log(total) : std::exp(in->real(i)) / total;
    }
  }
  const Tolerance tolerance = SumTolerance(dtype, 100 + shape[dim]);
  const Tensor* out = test.Out("out", shape, out_dtype, backward ? From(exact) : nullptr);
  if (!backward) {
    if (!test.Run(&TenonKernels::softmax, {0, dim, logarithm, out, in})) return;
    return test.Expect(out, From(exact), tolerance);
  }
  const Tensor* grad_out = test.In("grad_out", shape, out_dtype, test.Uniforms(-1, 1));
  const Tensor* grad_in = test.Out("grad_in", shape, dtype);
  if (!test.Run(&TenonKernels::softmax_backward,
                {0, dim, logarithm, out, nullptr, grad_out, grad_in})) {
    return;
  }
  for (const Shape& line : lines) {
    Real total = 0;
    for (const int64_t i : line) total += grad_out->real(i) * (logarithm ? 1 : out->real(i));
    for (const int64_t i : line) {
      exact[i] = logarithm ? grad_out->real(i) - std::exp(out->real(i)) * total
                           : out->real(i) * (grad_out->real(i) - total);
    }
  }
  test.Expect(grad_in, From(exact), tolerance);
}

}  // namespace

Checks SoftmaxChecks() {
  return {
      KernelCheck("kernel.softmax", 80, std::bind_front(Softmax, false)),
      KernelCheck("kernel.softmax_backward", 80, std::bind_front(Softmax, true)),
  };
}

}  // namespace tenon::conformance
