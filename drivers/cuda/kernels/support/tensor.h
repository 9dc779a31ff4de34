// The host's description of a strided tensor in GPU memory.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_TENSOR_H_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_TENSOR_H_

#include <cstdint>
#include <vector>

#include "drivers/common/dtypes.h"
#include "tenon/driver.h"

namespace tenon::cuda {

using drivers::ElementSize;
using drivers::IsFloating;
using drivers::IsHalf;
using Dims = std::vector<int64_t>;

constexpr bool IsComplex(TenonDtype dtype) {
  return dtype == TENON_COMPLEX64 || dtype == TENON_COMPLEX128;
}

// The dtype that arithmetic on a real `dtype` is done in: float32, float64 or int64.
constexpr TenonDtype Widened(TenonDtype dtype) {
  if (!IsFloating(dtype)) return TENON_INT64;
  return dtype == TENON_FLOAT64 ? TENON_FLOAT64 : TENON_FLOAT32;
}

constexpr int64_t DivideUp(int64_t count, int64_t part) { return (count + part - 1) / part; }

int64_t CountOf(const Dims& shape);
// Strides with no gaps. `order` lists the dimensions from the outermost; by default, row-major.
Dims DenseStrides(const Dims& shape, const Dims& order = {});

struct Tensor {
  Tensor() = default;
  Tensor(char* data, TenonDtype dtype, Dims shape, Dims strides);
  // Null gives an absent tensor. Implicit, since every kernel starts by converting its arguments.
  Tensor(const TenonTensor* tensor);

  explicit operator bool() const { return dtype != 0; }
  int rank() const { return static_cast<int>(shape.size()); }
  int64_t count() const { return CountOf(shape); }
  // The strides of dimensions of size 1 mean nothing, and are not compared.
  bool HasStrides(const Dims& wanted) const;
  bool IsAligned(int64_t bytes) const { return reinterpret_cast<uintptr_t>(data) % bytes == 0; }

  // Views. An absent tensor stays absent.
  Tensor As(Dims new_shape, Dims new_strides) const;
  Tensor Transposed(int a, int b) const;
  Tensor Narrowed(int dim, int64_t start, int64_t length) const;
  // The real (0) or imaginary (1) parts of a complex tensor.
  Tensor Part(int part) const;

  char* data = nullptr;
  TenonDtype dtype = 0;
  Dims shape, strides;
};

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_TENSOR_H_
