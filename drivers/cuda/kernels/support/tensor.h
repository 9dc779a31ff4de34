// The shared tensor view under this driver's name, and the arithmetic on its dtypes and sizes.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_TENSOR_H_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_TENSOR_H_

#include <cstdint>

#include "drivers/common/tensor.h"

namespace tenon::cuda {

using drivers::CountOf;
using drivers::DenseStrides;
using drivers::Dims;
using drivers::ElementSize;
using drivers::IsComplex;
using drivers::IsFloating;
using drivers::IsHalf;
using drivers::Tensor;

// The dtype that arithmetic on a real `dtype` is done in: float32, float64 or int64.
constexpr TenonDtype Widened(TenonDtype dtype) {
  if (!IsFloating(dtype)) return TENON_INT64;
  return dtype == TENON_FLOAT64 ? TENON_FLOAT64 : TENON_FLOAT32;
}

constexpr int64_t DivideUp(int64_t count, int64_t part) { return (count + part - 1) / part; }

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_TENSOR_H_
