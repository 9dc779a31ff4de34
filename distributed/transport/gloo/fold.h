// The arithmetic of a reduction, on one piece of each rank's values at a time.
#ifndef TENON_DISTRIBUTED_TRANSPORT_GLOO_FOLD_H_
#define TENON_DISTRIBUTED_TRANSPORT_GLOO_FOLD_H_

#include <c10/core/ScalarType.h>

#include <cstddef>
#include <cstdint>

namespace tenon {

// The running total may be wider than the values, so that a 16-bit sum is rounded only once.
// `bytes` is the size of one rank's piece, and `factor` is that rank's in TENON_PREMUL_SUM.
struct Fold {
  using Take = void (*)(void* total, const void* piece, size_t bytes, double factor);

  // Throws if the dtype has no such reduction.
  static Fold For(c10::ScalarType dtype, int32_t reduction);

  size_t item_size;
  size_t widening;  // The size of a total over that of a value.
  Take start, add;
  void (*finish)(void* result, const void* total, size_t bytes, int world);
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_GLOO_FOLD_H_
