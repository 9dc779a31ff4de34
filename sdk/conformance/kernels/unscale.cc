// The unscale kernel of loss scaling.
#include <cmath>

#include "sdk/conformance/kernels/multi_tensor.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

void Unscale(TestCase& test) {
  const TenonDtype dtype = test.AnyFloat();
  const int count = AnyCount(test), non_finite = test.OneIn(2) ? test.Between(0, count - 1) : -1;
  TensorList grads;
  for (int i = 0; i < count; ++i) {
    const Shape shape = ShapeAmong(test, count);
    const int64_t where = i == non_finite ? test.Between(0, Count(shape) - 1) : -1;
    grads.push_back(test.Out("grad", shape, dtype, [&](int64_t at) {
      return at == where ? test.Pick<Real>({NAN, INFINITY, -INFINITY}) : test.Uniform(-99, 99);
    }));
  }
  const Real factor = test.Pick({1.0, 0.25, 0.375}), found_before = test.OneIn(4);
  const Tensor* inverse_scale = test.In("inverse_scale", {1}, TENON_FLOAT32, From({factor}));
  const Tensor* found_inf = test.Out("found_inf", {1}, TENON_FLOAT32, From({found_before}));
  if (!test.Run(&TenonKernels::unscale, {0, count, DataOrNull(grads), inverse_scale, found_inf}))
    return;
  test.Expect(found_inf, From({non_finite >= 0 ? 1 : found_before}));
  for (int i = 0; i < count; ++i) {
    const Tensor* grad = At(grads, i);
    test.Expect(grad, [&](int64_t at) { return grad->real(at) * factor; }, {Widened(dtype), 1});
  }
}

}  // namespace

Checks UnscaleChecks() { return {KernelCheck("kernel.unscale", 60, Unscale)}; }

}  // namespace tenon::conformance
