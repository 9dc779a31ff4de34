// Fused Adam, AdamW and SGD.
#include <algorithm>

#include "device/driver/current_device.h"
#include "ops/kernels/multi_tensor.h"

namespace tenon {
namespace {

// What an algorithm does not use is empty.
struct State {
  Tensors params, grads, first, second, max_second, steps;
};

bool Step(TenonOptimizerStep step, const State& state, Input rate, const Tensor& grad_scale,
          const Tensor& found_inf) {
  const Tensors& params = state.params;
  const auto alike = [](const Tensor& tensor, const Tensor& param) {
    return tensor.sizes() == param.sizes() && tensor.dtype() == param.dtype() && CanUpdate(tensor);
  };
  for (const Tensors* list :
       {&params, &state.grads, &state.first, &state.second, &state.max_second}) {
    if (!list->empty() && !std::ranges::equal(*list, params, alike)) return false;
  }
  if (params.empty() || state.grads.empty() || !IsAbsentOrOneFloat(grad_scale) ||
      !IsAbsentOrOneFloat(found_inf)) {
    return false;
  }
  if (rate.tensor.defined() && rate.tensor.is_cpu()) rate = rate.tensor.item();
  if (rate.tensor.defined() && (rate.tensor.numel() != 1 || !rate.tensor.is_floating_point()))
    return false;

  KernelCall call(c10::Device(kTenon, CurrentDevice()));
  Lists lists(call, params);
  step.count = lists.count();
  step.params = lists.Describe(params);
  step.grads = lists.Describe(state.grads);
  step.first = lists.Describe(state.first);
  step.second = lists.Describe(state.second);
  step.max_second = lists.Describe(state.max_second);
  step.steps = lists.Describe(state.steps, &KernelCall::In);
  step.learning_rate =
      call.Keep(TenonOperand{.size = sizeof(TenonOperand),
                             .tensor = call.In(rate.tensor),
                             .constant = rate.constant ? call.Constant(*rate.constant) : nullptr});
  step.grad_scale = call.In(grad_scale);
  step.found_inf = call.In(found_inf);
  return step.count == 0 || call.Run(&TenonKernels::optimizer_step, step);
}

template <int algorithm, typename Rate>
bool Adam(const Tensors& params, const Tensors& grads, const Tensors& first, const Tensors& second,
          const Tensors& max_second, const Tensors& steps, const Rate& rate, double beta1,
          double beta2, double weight_decay, double epsilon, bool amsgrad, bool maximize,
          const Tensor& grad_scale, const Tensor& found_inf) {
  const auto is_count = [](const Tensor& step) {
    return step.numel() == 1 && step.is_floating_point();
  };
  return !first.empty() && !second.empty() && max_second.empty() != amsgrad &&
         steps.size() == params.size() && std::ranges::all_of(steps, is_count) &&
         Step({.algorithm = algorithm,
               .beta1 = beta1,
               .beta2 = beta2,
               .epsilon = epsilon,
               .weight_decay = weight_decay,
               .maximize = maximize},
              {params, grads, first, second, max_second, steps}, rate, grad_scale, found_inf);
}

template <typename Rate>
bool Sgd(const Tensors& params, const Tensors& grads, const Tensors& buffers, double weight_decay,
         double momentum, const Rate& rate, double dampening, bool nesterov, bool maximize,
         bool first_step, const Tensor& grad_scale, const Tensor& found_inf) {
  return buffers.empty() == (momentum == 0) &&
         Step({.algorithm = TENON_SGD,
               .weight_decay = weight_decay,
               .momentum = momentum,
               .dampening = dampening,
               .maximize = maximize,
               .nesterov = nesterov,
               .first_step = first_step},
              {params, grads, buffers}, rate, grad_scale, found_inf);
}

const AdapterTable kOptimizers(TENON_KERNEL(optimizer_step),
                               {
                                   {"_fused_adam_", Typed(Adam<TENON_ADAM, Scalar>)},
                                   {"_fused_adam_.tensor_lr", Typed(Adam<TENON_ADAM, Tensor>)},
                                   {"_fused_adamw_", Typed(Adam<TENON_ADAMW, Scalar>)},
                                   {"_fused_adamw_.tensor_lr", Typed(Adam<TENON_ADAMW, Tensor>)},
                                   {"_fused_sgd_", Typed(Sgd<Scalar>)},
                                   {"_fused_sgd_.tensor_lr", Typed(Sgd<Tensor>)},
                               });

}  // namespace
}  // namespace tenon
