// The reduce kernel, with one check for each operation.
#include <cmath>

#include "sdk/conformance/kernels/reduction.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

Number Reduced(int32_t op, const Tensor& in, const Shape& group, Real p) {
  Number sum = 0;
  Real powers = 0;
  int64_t best = 0, nonzero = 0;
  for (int64_t k = 0; k < std::ssize(group); ++k) {
    const Real value = in.real(group[k]), leader = in.real(group[best]);
    sum = Plus(sum, in.at(group[k]), in.dtype);
    if (op == TENON_REDUCE_NORM) powers += std::pow(std::abs(value), p);
    nonzero += in.at(group[k]) != Number();
    const bool leads = op == TENON_REDUCE_MIN ? value < leader : value > leader;
    if (!std::isnan(leader) && (leads || std::isnan(value))) best = k;
  }
  if (op == TENON_REDUCE_SUM) return sum;
  if (op == TENON_REDUCE_MEAN) return sum / static_cast<Real>(group.size());
  if (op == TENON_REDUCE_NORM) return std::pow(powers, 1 / p);
  if (op == TENON_REDUCE_ANY) return nonzero > 0;
  if (op == TENON_REDUCE_ALL) return nonzero == std::ssize(group);
  return op == TENON_REDUCE_ARGMAX ? best : in.at(group[best]);
}

void Reduce(int32_t op, TestCase& test) {
  const bool sums = op == TENON_REDUCE_SUM,
             floats = op == TENON_REDUCE_MEAN || op == TENON_REDUCE_NORM;
  const bool logical = op == TENON_REDUCE_ANY || op == TENON_REDUCE_ALL;
  const TenonDtype dtype = sums || logical ? test.AnyDtype()
                           : floats        ? test.AnyFloat()
                                           : test.Between(TENON_BOOL, TENON_FLOAT64);
  const Shape shape = test.AnyShape(0);
  Shape kept = shape;
  for (int64_t& size : kept) size = test.OneIn(2) ? 1 : size;
  const int64_t terms = Count(shape) / Count(kept);
  Values values = test.AnyValues(dtype);
  if (logical) {
    const bool any = op == TENON_REDUCE_ANY;
    values = test.WithSpecials(any ? test.Integers(0, 0) : test.Integers(1, 3), 2 * terms,
                               {any ? 2.0L : 0});
    if (IsComplex(dtype)) values = [real = values](int64_t i) { return real(i) * Number(0, 1); };
  } else if (IsFloating(dtype) && test.OneIn(3)) {
    values = test.WithSpecials(values, terms + 1, {NAN, -INFINITY});
  }
  const Tensor* in = test.In("in", shape, dtype, values);
  const Tensor* out = test.Out("out", kept,
                               logical ? (dtype == TENON_UINT8 ? dtype : TENON_BOOL)
                               : op == TENON_REDUCE_ARGMAX ? TENON_INT64
                               : sums || floats            ? SumDtype(test, dtype)
                                                           : dtype);
  const double p = op == TENON_REDUCE_NORM ? test.Pick({2.0, 2.0, 1.0, 3.0, 0.5}) : 0;
  if (p != 0) test.Note("p ", p);
  if (!test.Run(&TenonKernels::reduce, {0, op, out, in, p})) return;
  const std::vector<Shape> groups = Groups(shape, kept);
  test.Expect(
      out, [&](int64_t i) { return Reduced(op, *in, groups[i], p); },
      sums || floats ? SumTolerance(dtype, terms) : Tolerance{});
}

}  // namespace

Checks ReduceChecks() {
  Checks checks;
  for (int32_t op = TENON_REDUCE_SUM;
       const char* name : {"sum", "mean", "min", "max", "argmax", "norm", "any", "all"}) {
    checks.push_back(KernelCheck(Join("kernel.reduce.", name), 100, std::bind_front(Reduce, op++)));
  }
  return checks;
}

}  // namespace tenon::conformance
