#include "drivers/cuda/kernels/support/tensor.h"

#include <functional>
#include <numeric>
#include <utility>

#include "drivers/cuda/runtime/device.h"

namespace tenon::cuda {

int64_t CountOf(const Dims& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

Dims DenseStrides(const Dims& shape, const Dims& order) {
  Dims strides(shape.size());
  for (int64_t place = std::ssize(shape) - 1, stride = 1; place >= 0; --place) {
    const int64_t dim = order.empty() ? place : order[place];
    strides[dim] = stride;
    stride *= shape[dim];
  }
  return strides;
}

Tensor::Tensor(char* data, TenonDtype dtype, Dims shape, Dims strides)
    : data(data), dtype(dtype), shape(std::move(shape)), strides(std::move(strides)) {}

Tensor::Tensor(const TenonTensor* tensor) {
  if (tensor == nullptr) return;
  if (tensor->rank < 0 || tensor->rank > TENON_MAX_RANK || ElementSize(tensor->dtype) == 0) {
    throw Error(TENON_INVALID, "a tensor has rank ", tensor->rank, " and dtype ", tensor->dtype);
  }
  data = static_cast<char*>(tensor->data->address);
  dtype = tensor->dtype;
  shape.assign(tensor->shape, tensor->shape + tensor->rank);
  strides.assign(tensor->strides, tensor->strides + tensor->rank);
}

bool Tensor::HasStrides(const Dims& wanted) const {
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape[dim] != 1 && strides[dim] != wanted[dim]) return false;
  }
  return true;
}

Tensor Tensor::As(Dims new_shape, Dims new_strides) const {
  return *this ? Tensor(data, dtype, std::move(new_shape), std::move(new_strides)) : Tensor();
}

Tensor Tensor::Transposed(int a, int b) const {
  if (!*this) return {};
  Tensor view = *this;
  std::swap(view.shape[a], view.shape[b]);
  std::swap(view.strides[a], view.strides[b]);
  return view;
}

Tensor Tensor::Narrowed(int dim, int64_t start, int64_t length) const {
  if (!*this) return {};
  Tensor view = *this;
  view.data += start * strides[dim] * ElementSize(dtype);
  view.shape[dim] = length;
  return view;
}

Tensor Tensor::Part(int part) const {
  Tensor view = *this;
  view.dtype = dtype == TENON_COMPLEX64 ? TENON_FLOAT32 : TENON_FLOAT64;
  view.data += part * ElementSize(view.dtype);
  for (int64_t& stride : view.strides) stride *= 2;
  return view;
}

}  // namespace tenon::cuda
