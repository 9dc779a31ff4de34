// SGD, Adam and AdamW.
#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/multi_tensor.cuh"

namespace tenon::cuda {
namespace {

template <typename T>
struct Step {
  TENON_INLINE void operator()(const Parameter& parameter, int64_t first, int64_t end,
                               int jump) const {
    if (found_inf && found_inf.Get<float>() != 0) return;
    const double rate = rate_tensor ? rate_tensor.Get<double>() : rate_constant;
    const T scale = grad_scale ? grad_scale.Get<float>() : 1;
    const T shrink = algorithm == TENON_ADAMW ? 1 - rate * weight_decay : 1;
    const T decay = algorithm == TENON_ADAMW ? 0 : weight_decay;
    T pace = rate, spread = 1;
    if (algorithm != TENON_SGD) {
      const double steps = LoadAnyDtype<double>(parameter.step, parameter.step_dtype);
      pace = rate / (1 - std::pow(beta1, steps));
      spread = 1 / std::sqrt(1 - std::pow(beta2, steps));
    }
    for (; first < end; first += jump) {
      Pack<T> change = parameter[kGrad].Read<T>(first, end),
              param = parameter[kParam].Read<T>(first, end);
      if (grad_scale) {
        TENON_LANES(i, T) change[i] /= scale;
        parameter[kGrad].Write(first, end, change);
      }
      TENON_LANES(i, T) {
        if (maximize) change[i] = -change[i];
        if (decay != 0) change[i] += decay * param[i];
      }
      if (algorithm != TENON_SGD) {
        AdamUpdate(parameter, first, end, spread, change);
      } else if (parameter[kFirst]) {
        MomentumUpdate(parameter[kFirst], first, end, change);
      }
      TENON_LANES(i, T) param[i] = param[i] * shrink - pace * change[i];
      parameter[kParam].Write(first, end, param);
    }
  }

  TENON_INLINE void AdamUpdate(const Parameter& parameter, int64_t first, int64_t end, T spread,
                               Pack<T>& change) const {
    Pack<T> mean = parameter[kFirst].Read<T>(first, end),
            square = parameter[kSecond].Read<T>(first, end);
    TENON_LANES(i, T) {
      mean[i] = T(beta1) * mean[i] + T(1 - beta1) * change[i];
      square[i] = T(beta2) * square[i] + T(1 - beta2) * change[i] * change[i];
    }
    parameter[kFirst].Write(first, end, mean);
    parameter[kSecond].Write(first, end, square);
    if (parameter[kMaxSecond]) {
      const Pack<T> largest = parameter[kMaxSecond].Read<T>(first, end);
      TENON_LANES(i, T) square[i] = Larger(square[i], largest[i]);
      parameter[kMaxSecond].Write(first, end, square);
    }
    TENON_LANES(i, T) change[i] = mean[i] / (std::sqrt(square[i]) * spread + epsilon);
  }

  TENON_INLINE void MomentumUpdate(const StridedSpan& buffer, int64_t first, int64_t end,
                                   Pack<T>& change) const {
    Pack<T> speed = change;
    if (!first_step) {
      speed = buffer.Read<T>(first, end);
      TENON_LANES(i, T) speed[i] = momentum * speed[i] + undamped * change[i];
    }
    buffer.Write(first, end, speed);
    TENON_LANES(i, T) change[i] = nesterov ? change[i] + momentum * speed[i] : speed[i];
  }

  int algorithm;
  StridedSpan rate_tensor, grad_scale, found_inf;
  double rate_constant, beta1, beta2, weight_decay;
  T epsilon, momentum, undamped;
  bool maximize, nesterov, first_step;
};

template <typename T>
void StepIn(Call& call, const std::vector<Parameter>& parameters, const TenonOptimizerStep& args) {
  const TenonOperand& rate = *args.learning_rate;
  UpdateParameters<T>(
      call, parameters,
      Step<T>{args.algorithm, StridedSpan::Of(rate.tensor), StridedSpan::Of(args.grad_scale),
              StridedSpan::Of(args.found_inf), rate.constant != nullptr ? rate.constant->real : 0,
              args.beta1, args.beta2, args.weight_decay, T(args.epsilon), T(args.momentum),
              T(1 - args.dampening), args.maximize != 0, args.nesterov != 0, args.first_step != 0});
}

}  // namespace

bool OptimizerStep(Call& call, const TenonOptimizerStep& args) {
  if (!AllFloating(args.params, args.count) || args.algorithm < TENON_SGD ||
      args.algorithm > TENON_ADAMW) {
    return false;
  }
  std::vector<Parameter> parameters;
  parameters.reserve(args.count);
  for (int i = 0; i < args.count; ++i) {
    const auto of = [i](const TenonTensor* const* list) {
      return Tensor(list != nullptr ? list[i] : nullptr);
    };
    parameters.push_back(ParameterOf(
        call,
        {of(args.grads), of(args.params), of(args.first), of(args.second), of(args.max_second)},
        of(args.steps)));
  }
  StepIn<float>(call, parameters, args);
  StepIn<double>(call, parameters, args);
  return true;
}

}  // namespace tenon::cuda
