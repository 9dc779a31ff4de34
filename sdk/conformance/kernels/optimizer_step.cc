// The optimizer_step kernel, against the formulas in the documentation of torch.optim.
#include <algorithm>
#include <cmath>

#include "sdk/conformance/kernels/multi_tensor.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

struct Element {
  Real param, grad, first, second, max_second;
};

Element Stepped(Element e, const TenonOptimizerStep& o, Real rate, Real step) {
  Real g = o.maximize ? -e.grad : e.grad;
  if (o.algorithm == TENON_ADAMW) {
    e.param -= rate * o.weight_decay * e.param;
  } else {
    g += o.weight_decay * e.param;
  }
  if (o.algorithm == TENON_SGD) {
    if (o.first != nullptr) {
      e.first = o.first_step ? g : o.momentum * e.first + (1 - Real{o.dampening}) * g;
      g = o.nesterov ? g + o.momentum * e.first : e.first;
    }
    e.param -= rate * g;
    return e;
  }
  e.first += (1 - Real{o.beta1}) * (g - e.first);
  e.second += (1 - Real{o.beta2}) * (g * g - e.second);
  e.max_second = std::max(e.max_second, e.second);
  const Real mean = e.first / (1 - std::pow(Real{o.beta1}, step));
  const Real square =
      (o.max_second ? e.max_second : e.second) / (1 - std::pow(Real{o.beta2}, step));
  e.param -= rate * mean / (std::sqrt(square) + o.epsilon);
  return e;
}

void OptimizerStep(int32_t algorithm, TestCase& test) {
  const TenonDtype dtype = test.AnyFloat();
  const bool adam = algorithm != TENON_SGD, momentum = !adam && !test.OneIn(3);
  const bool amsgrad = adam && test.OneIn(3), skipped = test.OneIn(8);
  const int count = AnyCount(test);
  TenonOptimizerStep call = {.algorithm = algorithm,
                             .count = count,
                             .beta1 = 0.9,
                             .beta2 = 0.95,
                             .epsilon = test.Pick({1e-8, 0.1}),
                             .weight_decay = test.Pick({0.0, 0.25}),
                             .momentum = momentum ? 0.75 : 0,
                             .maximize = test.OneIn(4),
                             .nesterov = momentum && test.OneIn(3),
                             .first_step = momentum && test.OneIn(3)};
  if (momentum && !call.nesterov) call.dampening = test.Pick({0.0, 0.25});
  test.Note("epsilon ", call.epsilon, ", weight_decay ", call.weight_decay, ", dampening ",
            call.dampening, ", maximize ", call.maximize, ", nesterov ", call.nesterov,
            ", first_step ", call.first_step, ", found_inf ", skipped);
  const Real rate = 0.125, scale = test.Pick({1, 4});
  TensorList params, grads, first, second, max_second, steps;
  for (int i = 0; i < count; ++i) {
    const Shape shape = ShapeAmong(test, count);
    const Values signed_values = test.Uniforms(-1, 1), squares = test.Uniforms(0.1, 1);
    params.push_back(test.Out("param", shape, dtype, signed_values));
    grads.push_back(test.Out("grad", shape, dtype, signed_values));
    if (adam || momentum) {
      first.push_back(test.Out("first", shape, dtype, call.first_step ? nullptr : signed_values));
    }
    if (amsgrad) max_second.push_back(test.Out("max_second", shape, dtype, squares));
    if (!adam) continue;
    second.push_back(test.Out("second", shape, dtype, squares));
    steps.push_back(test.In("step", {}, TENON_FLOAT32, test.Integers(1, 30)));
  }
  const auto single = [&](const char* name, Real value) {
    return test.In(name, {}, TENON_FLOAT32, From({value}));
  };
  call.params = DataOrNull(params);
  call.grads = DataOrNull(grads);
  call.first = DataOrNull(first);
  call.second = DataOrNull(second);
  call.max_second = DataOrNull(max_second);
  call.steps = DataOrNull(steps);
  call.learning_rate = test.OneIn(2) ? test.Operand(single("learning_rate", rate))
                                     : test.Operand(nullptr, test.Scalar(rate, dtype));
  if (scale != 1) call.grad_scale = single("grad_scale", scale);
  if (skipped || test.OneIn(2)) call.found_inf = single("found_inf", skipped);
  if (!test.Run(&TenonKernels::optimizer_step, call) || skipped) return;

  for (int i = 0; i < count; ++i) {
    const auto before = [&](const TensorList& list, int64_t at) {
      return list.empty() || At(list, i)->values.empty() ? 0 : At(list, i)->real(at);
    };
    const auto expect = [&](const TensorList& list, Real Element::* field) {
      const auto exact = [&](int64_t at) {
        const Element old = {before(params, at), before(grads, at) / scale, before(first, at),
                             before(second, at), before(max_second, at)};
        return Stepped(old, call, rate, before(steps, 0)).*field;
      };
      test.Expect(At(list, i), exact, {Widened(dtype), 64});
    };
    expect(params, &Element::param);
    expect(grads, &Element::grad);
    expect(first, &Element::first);
    expect(second, &Element::second);
    expect(max_second, &Element::max_second);
  }
}

}  // namespace

Checks OptimizerStepChecks() {
  return {
      KernelCheck("kernel.optimizer_step.sgd", 80, std::bind_front(OptimizerStep, TENON_SGD)),
      KernelCheck("kernel.optimizer_step.adam", 60, std::bind_front(OptimizerStep, TENON_ADAM)),
      KernelCheck("kernel.optimizer_step.adamw", 60, std::bind_front(OptimizerStep, TENON_ADAMW)),
  };
}

}  // namespace tenon::conformance
