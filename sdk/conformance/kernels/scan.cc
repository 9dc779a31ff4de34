// The scan kernel: cumulative sums.
#include "sdk/conformance/kernels/reduction.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

void Scan(TestCase& test) {
  const TenonDtype dtype = test.AnyDtype(), out_dtype = SumDtype(test, dtype);
  const Shape shape = test.AnyShape(1);
  const int dim = test.Between(0, std::ssize(shape) - 1);
  const bool in_place = dtype == out_dtype && test.OneIn(3);
  const Tensor* out = test.Out("out", shape, out_dtype, in_place ? test.AnyValues(dtype) : nullptr);
  const Tensor* in = in_place ? out : test.In("in", shape, dtype, test.AnyValues(dtype));
  test.Note("dim ", dim);
  if (!test.Run(&TenonKernels::scan, {0, out, in, dim})) return;
  std::vector<Number> sums(Count(shape));
  for (const Shape& line : Lines(shape, dim)) {
    Number sum = 0;
    for (const int64_t i : line) sums[i] = sum = Plus(sum, in->at(i), dtype);
  }
  test.Expect(out, [&](int64_t i) { return sums[i]; }, SumTolerance(dtype, shape[dim]));
}

}  // namespace

Checks ScanChecks() { return {KernelCheck("kernel.scan", 100, Scan)}; }

}  // namespace tenon::conformance
