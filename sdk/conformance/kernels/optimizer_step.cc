// Level 2: optimizer steps, as the documentation of torch.optim gives them, and unscale.
#include <algorithm>
#include <cmath>

#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

using List = std::vector<const TenonTensor*>;

const Tensor* At(const List& list, int i) {
  return list.empty() ? nullptr : static_cast<const Tensor*>(list[i]);
}

const TenonTensor* const* Lent(const List& list) { return list.empty() ? nullptr : list.data(); }

// Now and then more tensors than one launch of a multi-tensor kernel takes.
int AnyCount(Trial& trial) { return trial.OneIn(16) ? 130 : trial.Between(1, 3); }

Shape ShapeAmong(Trial& trial, int count) {
  return count > 3 ? Shape{trial.Between(1, 9)} : trial.AnyShape(0);
}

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

void OptimizerStep(int32_t algorithm, Trial& trial) {
  const TenonDtype dtype = trial.AnyFloat();
  const bool adam = algorithm != TENON_SGD, momentum = !adam && !trial.OneIn(3);
  const bool amsgrad = adam && trial.OneIn(3), skipped = trial.OneIn(8);
  const int count = AnyCount(trial);
  TenonOptimizerStep call = {.algorithm = algorithm,
                             .count = count,
                             .beta1 = 0.9,
                             .beta2 = 0.95,
                             .epsilon = trial.Pick({1e-8, 0.1}),
                             .weight_decay = trial.Pick({0.0, 0.25}),
                             .momentum = momentum ? 0.75 : 0,
                             .maximize = trial.OneIn(4),
                             .nesterov = momentum && trial.OneIn(3),
                             .first_step = momentum && trial.OneIn(3)};
  if (momentum && !call.nesterov) call.dampening = trial.Pick({0.0, 0.25});
  trial.Note("epsilon ", call.epsilon, ", weight_decay ", call.weight_decay, ", dampening ",
             call.dampening, ", maximize ", call.maximize, ", nesterov ", call.nesterov,
             ", first_step ", call.first_step, ", found_inf ", skipped);
  const Real rate = 0.125, scale = trial.Pick({1, 4});
  List params, grads, first, second, max_second, steps;
  for (int i = 0; i < count; ++i) {
    const Shape shape = ShapeAmong(trial, count);
    const Values signed_values = trial.Uniforms(-1, 1), squares = trial.Uniforms(0.1, 1);
    params.push_back(trial.Out("param", shape, dtype, signed_values));
    grads.push_back(trial.Out("grad", shape, dtype, signed_values));
    if (adam || momentum) {
      first.push_back(trial.Out("first", shape, dtype, call.first_step ? nullptr : signed_values));
    }
    if (amsgrad) max_second.push_back(trial.Out("max_second", shape, dtype, squares));
    if (!adam) continue;
    second.push_back(trial.Out("second", shape, dtype, squares));
    steps.push_back(trial.In("step", {}, TENON_FLOAT32, trial.Integers(1, 30)));
  }
  const auto single = [&](const char* name, Real value) {
    return trial.In(name, {}, TENON_FLOAT32, From({value}));
  };
  call.params = Lent(params);
  call.grads = Lent(grads);
  call.first = Lent(first);
  call.second = Lent(second);
  call.max_second = Lent(max_second);
  call.steps = Lent(steps);
  call.learning_rate = trial.OneIn(2) ? trial.Operand(single("learning_rate", rate))
                                      : trial.Operand(nullptr, trial.Scalar(rate, dtype));
  if (scale != 1) call.grad_scale = single("grad_scale", scale);
  if (skipped || trial.OneIn(2)) call.found_inf = single("found_inf", skipped);
  if (!trial.Run(&TenonKernels::optimizer_step, call) || skipped) return;

  for (int i = 0; i < count; ++i) {
    const auto before = [&](const List& list, int64_t at) {
      return list.empty() || At(list, i)->values.empty() ? 0 : At(list, i)->real(at);
    };
    const auto expect = [&](const List& list, Real Element::* field) {
      const auto exact = [&](int64_t at) {
        const Element old = {before(params, at), before(grads, at) / scale, before(first, at),
                             before(second, at), before(max_second, at)};
        return Stepped(old, call, rate, before(steps, 0)).*field;
      };
      trial.Expect(At(list, i), exact, {Widened(dtype), 64});
    };
    expect(params, &Element::param);
    expect(grads, &Element::grad);
    expect(first, &Element::first);
    expect(second, &Element::second);
    expect(max_second, &Element::max_second);
  }
}

void Unscale(Trial& trial) {
  const TenonDtype dtype = trial.AnyFloat();
  const int count = AnyCount(trial), spoiled = trial.OneIn(2) ? trial.Between(0, count - 1) : -1;
  List grads;
  for (int i = 0; i < count; ++i) {
    const Shape shape = ShapeAmong(trial, count);
    const int64_t where = i == spoiled ? trial.Between(0, Count(shape) - 1) : -1;
    grads.push_back(trial.Out("grad", shape, dtype, [&](int64_t at) {
      return at == where ? trial.Pick<Real>({NAN, INFINITY, -INFINITY}) : trial.Uniform(-99, 99);
    }));
  }
  const Real factor = trial.Pick({1.0, 0.25, 0.375}), found_before = trial.OneIn(4);
  const Tensor* inverse_scale = trial.In("inverse_scale", {1}, TENON_FLOAT32, From({factor}));
  const Tensor* found_inf = trial.Out("found_inf", {1}, TENON_FLOAT32, From({found_before}));
  if (!trial.Run(&TenonKernels::unscale, {0, count, Lent(grads), inverse_scale, found_inf})) return;
  trial.Expect(found_inf, From({spoiled >= 0 ? 1 : found_before}));
  for (int i = 0; i < count; ++i) {
    const Tensor* grad = At(grads, i);
    trial.Expect(grad, [&](int64_t at) { return grad->real(at) * factor; }, {Widened(dtype), 1});
  }
}

}  // namespace

Checks OptimizerChecks() {
  return {
      Trials("kernel.optimizer_step.sgd", 80, std::bind_front(OptimizerStep, TENON_SGD)),
      Trials("kernel.optimizer_step.adam", 60, std::bind_front(OptimizerStep, TENON_ADAM)),
      Trials("kernel.optimizer_step.adamw", 60, std::bind_front(OptimizerStep, TENON_ADAMW)),
      Trials("kernel.unscale", 60, Unscale),
  };
}

}  // namespace tenon::conformance
