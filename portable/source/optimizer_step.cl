// One element of a fused optimizer's step. `grad_scale` and `found_inf` are 1 and 0 if not given.
// Each tensor comes as a Ref to write, and as its old value, which a GPU loads ahead.

#if defined(SGD) || defined(ADAM)
TENON_FUNCTION T unscaled(Ref grad, T old_grad, T grad_scale) {
  if (!SCALED) return old_grad;
  const T value = old_grad / grad_scale;
  put(grad, 0, value);
  return value;
}
#endif

#if defined(SGD)
BODY {
  if (found_inf != 0) return;
  T change = direction * unscaled(grad, old_grad, grad_scale);
  if (decay != 0) change += decay * old_param;
#if MOMENTUM
  const T velocity = first_step ? change : momentum * old_first + undamped * change;
  put(first, 0, velocity);
  change = nesterov ? change + momentum * velocity : velocity;
#endif
  put(param, 0, old_param - rate * change);
}
#endif

#if defined(ADAM_CORRECTIONS)
// Once for each parameter. A power of beta near 1 would lose most of its digits to the subtraction.
BODY {
  put(out, 0, -expm1(steps * log_beta1));
  put(out, 1, sqrt(-expm1(steps * log_beta2)));
}
#endif

#if defined(ADAM)
BODY {
  if (found_inf != 0) return;
  T value = old_param, change = direction * unscaled(grad, old_grad, grad_scale);
  if (decay != 0) change += decay * value;
  value *= 1 - rate * decoupled_decay;
  const T mean = interpolate(old_first, change, rest1);
  T square = beta2 * old_second + rest2 * change * change;
  put(first, 0, mean);
  put(second, 0, square);
#if AMSGRAD
  square = maximum(old_max_second, square);
  put(max_second, 0, square);
#endif
  put(param, 0,
      value - rate / first_correction * mean / (sqrt(square) / second_correction + epsilon));
}
#endif
