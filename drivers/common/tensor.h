// A strided view of device memory.
//
// A TenonTensor is only lent for a call. A Tensor is a copy of its description, so queued work may
// keep it, and a kernel may take further views of it. It never touches the elements. For example,
// one head of a [B,H,L,E] tensor, as an [E,L] matrix, is
//
//   Tensor(args.key).Selected(0, batch).Selected(0, head).Transposed(0, 1)
#ifndef TENON_DRIVERS_COMMON_TENSOR_H_
#define TENON_DRIVERS_COMMON_TENSOR_H_

#include <cstdint>

#include "drivers/common/dims.h"
#include "drivers/common/dtypes.h"
#include "tenon/driver.h"

namespace tenon::drivers {

int64_t CountOf(const Dims& shape);
// Strides with no gaps. `order` lists the dimensions from the outermost; by default, row-major.
Dims DenseStrides(const Dims& shape, const Dims& order = {});

struct Tensor {
  // An optional tensor that was left out. It is false, has no elements, and so have its views.
  Tensor() = default;
  // Null gives an absent tensor. Implicit, since every kernel starts by converting its arguments.
  Tensor(const TenonTensor* tensor);
  Tensor(const TenonBuffer& first, TenonDtype dtype, const Dims& shape, const Dims& strides);
  // For memory that is known only by its address.
  Tensor(void* data, TenonDtype dtype, const Dims& shape, const Dims& strides);

  explicit operator bool() const { return dtype != 0; }
  int rank() const { return static_cast<int>(shape.size()); }
  int64_t count() const { return *this ? CountOf(shape) : 0; }
  // The number of elements from the first to the last, gaps included.
  int64_t Extent() const;
  // The strides of dimensions of size 1 mean nothing, and are not compared.
  bool HasStrides(const Dims& wanted) const;
  bool IsContiguous() const { return HasStrides(DenseStrides(shape)); }
  // Of the address, or where there is none, of the offset.
  bool IsAligned(int64_t bytes) const;

  // Views of the same memory. Their dimensions and indices must be in range.
  Tensor As(const Dims& new_shape, const Dims& new_strides) const;
  Tensor Transposed(int a, int b) const;
  // Dimension `dim` goes last, and the others keep their order.
  Tensor MovedLast(int dim) const;
  Tensor Narrowed(int dim, int64_t start, int64_t length) const;
  // One index of `dim`, without that dimension.
  Tensor Selected(int dim, int64_t index) const;
  // The real (0) or imaginary (1) parts of a complex tensor.
  Tensor Part(int part) const;

  // The first element, both ways that a TenonBuffer names it. `data` is null on a device whose
  // memory has no addresses.
  char* data = nullptr;
  TenonMemory* memory = nullptr;
  uint64_t offset = 0;

  TenonDtype dtype = 0;
  Dims shape, strides;
};

}  // namespace tenon::drivers

#endif  // TENON_DRIVERS_COMMON_TENSOR_H_
