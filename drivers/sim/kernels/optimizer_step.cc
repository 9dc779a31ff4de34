// SGD, Adam and AdamW, over a model's whole list of parameters.
#include <cmath>

#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {
namespace {

struct Parameter {
  View param, grad, first, second, max_second, step;
};

// Only the numbers in `options` are still valid here.
void Step(const TenonOptimizerStep& options, const Parameter& views, double rate,
          const View& grad_scale) {
  std::vector<double> param = views.param.Read(), grad = views.grad.Read();
  std::vector<double> first = views.first.Read(), second = views.second.Read();
  std::vector<double> max_second = views.max_second.Read();
  for (const double scale : grad_scale.Read()) {
    for (double& g : grad) g /= scale;
    views.grad.Write(grad);
  }
  const double step = views.step ? views.step.Read()[0] : 0;
  const double first_bias = 1 - std::pow(options.beta1, step);
  const double second_bias = 1 - std::pow(options.beta2, step);
  for (size_t i = 0; i < param.size(); ++i) {
    double change = options.maximize != 0 ? -grad[i] : grad[i];
    if (options.weight_decay != 0 && options.algorithm == TENON_ADAMW) {
      param[i] *= 1 - rate * options.weight_decay;
    } else if (options.weight_decay != 0) {
      change += options.weight_decay * param[i];
    }
    if (options.algorithm != TENON_SGD) {
      first[i] = options.beta1 * first[i] + (1 - options.beta1) * change;
      double square = second[i] = options.beta2 * second[i] + (1 - options.beta2) * change * change;
      if (views.max_second) square = max_second[i] = Maximum(max_second[i], square);
      change = first[i] / first_bias / (std::sqrt(square / second_bias) + options.epsilon);
    } else if (views.first) {
      first[i] = options.first_step != 0
                     ? change
                     : options.momentum * first[i] + (1 - options.dampening) * change;
      change = options.nesterov != 0 ? change + options.momentum * first[i] : first[i];
    }
    param[i] -= rate * change;
  }
  views.param.Write(param);
  views.first.Write(first);
  views.second.Write(second);
  views.max_second.Write(max_second);
}

}  // namespace

TenonStatus OptimizerStep(TenonContext* context, const TenonLaunch* launch,
                          const TenonOptimizerStep* args) {
  Kernel kernel(context, launch);
  Require(args->algorithm == TENON_SGD ||
              (args->first != nullptr && args->second != nullptr && args->steps != nullptr),
          "Adam needs moments and steps.");
  std::vector<Parameter> parameters;
  for (int i = 0; i < args->count; ++i) {
    const auto at = [i](const TenonTensor* const* list) {
      return list != nullptr ? list[i] : nullptr;
    };
    const View param = kernel.Out(args->params[i]);
    if (!IsFloating(param.dtype)) return TENON_DECLINED;
    const auto like_param = [&](const TenonTensor* const* list) {
      return kernel.Out(at(list), param.shape);
    };
    parameters.push_back({param, like_param(args->grads), like_param(args->first),
                          like_param(args->second), like_param(args->max_second),
                          OneElement(kernel.In(at(args->steps)))});
  }
  const TenonOperand* given = args->learning_rate;
  const View rate = OneElement(given->tensor != nullptr ? kernel.In(given->tensor)
                                                        : kernel.Constant(given->constant, {}));
  const View grad_scale = OneElement(kernel.In(args->grad_scale));
  const View found_inf = OneElement(kernel.In(args->found_inf));
  return kernel.Run([=, options = *args] {
    if (found_inf && found_inf.Read()[0] != 0) return;
    for (const Parameter& parameter : parameters)
      Step(options, parameter, rate.Read()[0], grad_scale);
  });
}

}  // namespace tenon::sim
