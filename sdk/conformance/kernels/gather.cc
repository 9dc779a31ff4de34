// The gather kernel.
#include "sdk/conformance/kernels/indexing.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

void Gather(Indices indices, TestCase& test) {
  const IndexCall call = AnyIndexCall(Written::kValues, indices, test);
  if (!test.Run(&TenonKernels::gather, call.Arguments(), StatusFor(indices))) return;
  if (indices == Indices::kBad) return test.Ignore(call.values);
  test.Expect(call.values, [&](int64_t i) { return call.table->at(call.TableIndex(i)); });
}

}  // namespace

Checks GatherChecks() { return IndexChecks("kernel.gather", Gather); }

}  // namespace tenon::conformance
