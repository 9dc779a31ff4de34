// The loss kernel and its backward pass: negative log likelihood.
#include <algorithm>
#include <iterator>

#include "sdk/conformance/kernels/indexing.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

void Loss(bool backward, Indices indices, TestCase& test) {
  const bool bad = indices == Indices::kBad;
  const TenonDtype dtype = test.AnyFloat(), row_dtype = test.Pick({dtype, Widened(dtype)});
  const int64_t rows = test.Pick({1, 5, 300}), classes = test.Pick({1, 3, 70});
  const int64_t ignored = test.Pick<int64_t>({-100, classes - 1});
  test.Note("ignore_index ", ignored);
  const Values good =
      test.WithSpecials(test.Integers(0, classes - 1), 4, {static_cast<Real>(ignored)});
  const Tensor* target =
      bad ? test.Out("target", {rows}, TENON_INT64, WithBadIndex(test, good, rows, 0, classes))
          : test.In("target", {rows}, TENON_INT64, good);
  const Tensor* weight =
      test.OneIn(2) ? nullptr : test.In("weight", {classes}, dtype, test.Uniforms(0, 2));
  const auto chosen = [&](int64_t row) { return static_cast<int64_t>(target->real(row)); };
  const auto weight_of = [&](int64_t row) -> Real {
    if (chosen(row) == ignored) return 0;
    return weight ? weight->real(chosen(row)) : 1;
  };
  TenonLoss call = {.target = target, .weight = weight, .ignore_index = ignored};
  const Tolerance tolerance = {Widened(dtype), 4};
  if (backward) {
    const Tensor* grad_out = test.In("grad_out", {rows}, row_dtype, test.Uniforms(-1, 1));
    const Tensor* grad_in = test.Out("grad_in", {rows, classes}, dtype);
    call.grad_out = grad_out;
    call.grad_in = grad_in;
    if (!test.Run(&TenonKernels::loss_backward, call, StatusFor(indices))) return;
    if (bad) return test.Ignore(grad_in);
    const auto exact = [&](int64_t i) {
      const int64_t row = i / classes;
      return i % classes == chosen(row) ? -weight_of(row) * grad_out->real(row) : 0;
    };
    return test.Expect(grad_in, exact, tolerance);
  }
  const Tensor* in = test.In("in", {rows, classes}, dtype, test.Uniforms(-5, 0));
  const Tensor *out = test.Out("out", {rows}, row_dtype),
               *row_weight = test.Out("row_weight", {rows}, row_dtype);
  call.in = in;
  call.out = out;
  call.row_weight = row_weight;
  if (!test.Run(&TenonKernels::loss, call, StatusFor(indices))) return;
  if (bad) {
    test.Ignore(out);
    return test.Ignore(row_weight);
  }
  test.Expect(row_weight, weight_of);
  const auto exact = [&](int64_t row) {
    return chosen(row) == ignored ? 0 : -weight_of(row) * in->real(row * classes + chosen(row));
  };
  test.Expect(out, exact, tolerance);
}

}  // namespace

Checks LossChecks() {
  Checks checks = IndexChecks("kernel.loss", std::bind_front(Loss, false));
  std::ranges::move(IndexChecks("kernel.loss_backward", std::bind_front(Loss, true)),
                    std::back_inserter(checks));
  return checks;
}

}  // namespace tenon::conformance
