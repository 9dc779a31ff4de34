// Fused optimizers, loss scaling and random fills.
#include <algorithm>
#include <cmath>
#include <limits>

#include "device/generator.h"
#include "ops/kernels/common.h"

namespace tenon {
namespace {

using Tensors = std::vector<Tensor>;
using MaybeGenerator = const std::optional<at::Generator>&;

bool IsAbsentOrOneFloat(const Tensor& tensor) {
  return !tensor.defined() || (tensor.numel() == 1 && tensor.dtype() == at::kFloat);
}

bool CanUpdate(const Tensor& tensor) {
  return IsIn(tensor.scalar_type(), kFloats) && Writable(tensor);
}

// Describes the entries of lists that go with `leaders`, but for empty ones: a shard may be.
class Lists {
 public:
  Lists(KernelCall& call, const Tensors& leaders) : call_(call) {
    for (size_t i = 0; i < leaders.size(); ++i) {
      if (leaders[i].numel() > 0) places_.push_back(i);
    }
  }

  int32_t count() const { return places_.size(); }
  // Null for an empty list.
  const TenonTensor* const* Describe(const Tensors& list,
                                     decltype(&KernelCall::Out) as = &KernelCall::Out) {
    if (list.empty()) return nullptr;
    auto* described = call_.Keep<const TenonTensor*>(nullptr, count());
    for (int32_t i = 0; i < count(); ++i) described[i] = (call_.*as)(list[places_[i]]);
    return described;
  }

 private:
  KernelCall& call_;
  std::vector<size_t> places_;
};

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

bool Unscale(const Tensors& grads, const Tensor& found_inf, const Tensor& inverse_scale) {
  if (!std::ranges::all_of(grads, CanUpdate) || !IsAbsentOrOneFloat(found_inf) ||
      !IsAbsentOrOneFloat(inverse_scale)) {
    return false;
  }
  KernelCall call(found_inf.device());
  Lists lists(call, grads);
  const TenonTensor* flag = call.Out(found_inf);
  return lists.count() == 0 ||
         call.Run(&TenonKernels::unscale, {.count = lists.count(),
                                           .grads = lists.Describe(grads),
                                           .inverse_scale = call.In(inverse_scale),
                                           .found_inf = flag});
}

const AdapterTable kUnscale(TENON_KERNEL(unscale),
                            {{"_amp_foreach_non_finite_check_and_unscale_", Typed(Unscale)}});

// With no branch on a value, so that the host never waits for the device.
bool UpdateScale(const Tensor& scale, const Tensor& clean_steps, const Tensor& found_inf,
                 double growth, double backoff, int64_t interval) {
  if (!IsAbsentOrOneFloat(scale) || !IsAbsentOrOneFloat(found_inf) || found_inf.is_cpu() ||
      clean_steps.numel() != 1 || clean_steps.dtype() != at::kInt || !Fits(interval, at::kInt)) {
    return false;
  }
  const Tensor clean = found_inf.reshape({}).eq(0), next = clean_steps.reshape({}).add(1);
  const Tensor due = next.eq(interval), grown = scale.mul(growth);
  const Tensor finite = grown.abs().le(std::numeric_limits<float>::max());
  scale.copy_(grown.where(due.logical_and(finite), scale).where(clean, scale.mul(backoff)));
  clean_steps.copy_(next.mul(clean).mul(due.logical_not()));
  return true;
}

const AdapterTable kUpdateScale(TENON_KERNEL(elementwise),
                                {{"_amp_update_scale_", Typed(UpdateScale)}});

bool Draw(int distribution, Dtypes dtypes, const Tensor& self, double a, double b,
          MaybeGenerator generator) {
  const ScalarType dtype = self.scalar_type();
  if (!IsIn(dtype, dtypes) || !Writable(self)) return false;
  const RandomState state = DrawPositions(generator, self.device().index(), self.numel());
  KernelCall call(self.device());
  return self.numel() == 0 || call.Run(&TenonKernels::random, {.distribution = distribution,
                                                               .out = call.Out(self),
                                                               .a = a,
                                                               .b = b,
                                                               .seed = state.seed,
                                                               .offset = state.offset});
}

bool Uniform(const Tensor& self, double low, double high, MaybeGenerator generator) {
  const auto fits = [&](double value) {
    return std::isfinite(value) && Fits(value, self.scalar_type());
  };
  return low <= high && fits(low) && fits(high) && fits(high - low) &&
         Draw(TENON_UNIFORM, kFloats, self, low, high, generator);
}

bool Normal(const Tensor& self, double mean, double deviation, MaybeGenerator generator) {
  return deviation >= 0 && Draw(TENON_NORMAL, kFloats, self, mean, deviation, generator);
}

bool Bernoulli(const Tensor& self, double p, MaybeGenerator generator) {
  return 0 <= p && p <= 1 && Draw(TENON_BERNOULLI, kReals, self, p, 0, generator);
}

const AdapterTable kRandom(TENON_KERNEL(random), {
                                                     {"uniform_", Typed(Uniform)},
                                                     {"normal_", Typed(Normal)},
                                                     {"bernoulli_.float", Typed(Bernoulli)},
                                                 });

}  // namespace
}  // namespace tenon
