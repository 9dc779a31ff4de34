// Vector code over dense rows of float32, chosen at run time for this processor.
#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_VECTOR_MATH_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_VECTOR_MATH_H_

#include <cstddef>
#include <cstdint>

namespace tenon::host {

// (x - mean) * rstd has mean 0 and variance 1. RMS norm takes the mean as 0.
struct Moments {
  float mean, rstd;
};

struct VectorMath {
  // May or may not skip NaN.
  float (*max)(const float* x, size_t n);
  float (*dot)(const float* x, const float* y, size_t n);
  void (*scale)(float* x, size_t n, float factor);
  void (*add)(float* x, const float* y, size_t n);
  // x *= kept * factor, where each of `kept` is 0 or 1.
  void (*drop)(float* x, const uint8_t* kept, size_t n, float factor);
  // x = exp(x - shift). Returns the sum.
  float (*exponentiate)(float* x, size_t n, float shift);
  // grad = probability * (grad - mean_grad) * factor
  void (*softmax_backward)(float* grad, const float* probability, size_t n, float mean_grad,
                           float factor);
  // `weight` and `bias` may be null.
  Moments (*norm)(float* out, const float* x, const float* weight, const float* bias, size_t n,
                  bool centred, float epsilon);
  // Writes grad_x, and adds to grad_weight. Those two and `weight` may be null.
  void (*norm_backward)(float* grad_x, float* grad_weight, const float* grad, const float* x,
                        const float* weight, size_t n, bool centred, Moments moments);
  // With p = first + i * step: best[i] = x[p] and where[i] = p, if that is larger or NaN, or
  // where[i] is still negative.
  void (*keep_larger)(float* best, int32_t* where, size_t n, const float* x, int32_t first,
                      int32_t step);
};

const VectorMath& Simd();

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_VECTOR_MATH_H_
