// One element of a fused optimizer's step. `grad_scale` and `found_inf` are 1 and 0 if not given.

#if defined(SGD) || defined(ADAM)
TENON_FUNCTION T unscaled(Ref grad, T grad_scale) {
  if (!SCALED) return get(grad, 0);
  const T value = get(grad, 0) / grad_scale;
  put(grad, 0, value);
  return value;
}
#endif

#if defined(SGD)
BODY {
  if (found_inf != 0) return;
  const T old = get(param, 0);
  T change = direction * unscaled(grad, grad_scale);
  if (decay != 0) change += decay * old;
#if MOMENTUM
  const T velocity = first_step ? change : momentum * get(first, 0) + undamped * change;
  put(first, 0, velocity);
  change = nesterov ? change + momentum * velocity : velocity;
#endif
  put(param, 0, old - rate * change);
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
  T value = get(param, 0), change = direction * unscaled(grad, grad_scale);
  if (decay != 0) change += decay * value;
  value *= 1 - rate * decoupled_decay;
  const T mean = interpolate(get(first, 0), change, rest1);
  T square = beta2 * get(second, 0) + rest2 * change * change;
  put(first, 0, mean);
  put(second, 0, square);
#if AMSGRAD
  square = maximum(get(max_second, 0), square);
  put(max_second, 0, square);
#endif
  put(param, 0,
      value - rate / get(corrections, 0) * mean / (sqrt(square) / get(corrections, 1) + epsilon));
}
#endif
