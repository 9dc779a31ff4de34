// The scatter kernel, which overwrites or accumulates.
#include "sdk/conformance/kernels/indexing.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

void Scatter(Indices indices, TestCase& test) {
  const IndexCall call = AnyIndexCall(Written::kTable, indices, test);
  const Tensor *table = call.table, *values = call.values;
  if (!test.Run(&TenonKernels::scatter, call.Arguments(), StatusFor(indices))) return;
  if (indices == Indices::kBad) return test.Ignore(table);
  std::vector<Number> exact = table->values;
  std::vector<bool> settled(exact.size());
  for (int64_t i = 0; i < Count(values->sizes); ++i) {
    const int64_t at = call.TableIndex(i);
    if (call.accumulate) {
      exact[at] += values->at(i);
    } else if (!settled[at]) {  // Any one of the duplicates may win.
      exact[at] = values->at(i);
      settled[at] = exact[at] == test.Found(table, at);
    }
  }
  // Atomic additions round a long 16-bit sum at each step.
  const bool long_sum = call.accumulate && IsHalf(table->dtype) && values->sizes[call.dim] > 250;
  test.Expect(
      table, [&](int64_t i) { return exact[i]; },
      long_sum ? Tolerance{table->dtype, 8} : Tolerance{});
}

}  // namespace

Checks ScatterChecks() { return IndexChecks("kernel.scatter", Scatter); }

}  // namespace tenon::conformance
