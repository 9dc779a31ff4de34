#include "drivers/common/tensor.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "drivers/common/error.h"

namespace tenon::drivers {
namespace {

void Advance(Tensor& view, int64_t elements) {
  const int64_t bytes = elements * ElementSize(view.dtype);
  if (view.data != nullptr) view.data += bytes;
  view.offset += bytes;
}

}  // namespace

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

Tensor::Tensor(const TenonTensor* tensor) {
  if (tensor == nullptr) return;
  if (tensor->rank < 0 || tensor->rank > TENON_MAX_RANK || ElementSize(tensor->dtype) == 0) {
    throw Error(TENON_INVALID, "a tensor has rank ", tensor->rank, " and dtype ", tensor->dtype);
  }
  data = static_cast<char*>(tensor->data->address);
  memory = tensor->data->memory;
  offset = tensor->data->offset;
  dtype = tensor->dtype;
  shape.resize(tensor->rank);
  strides.resize(tensor->rank);
  std::copy_n(tensor->shape, tensor->rank, shape.begin());
  std::copy_n(tensor->strides, tensor->rank, strides.begin());
}

Tensor::Tensor(const TenonBuffer& first, TenonDtype dtype, const Dims& shape, const Dims& strides)
    : Tensor(first.address, dtype, shape, strides) {
  memory = first.memory;
  offset = first.offset;
}

Tensor::Tensor(void* data, TenonDtype dtype, const Dims& shape, const Dims& strides)
    : data(static_cast<char*>(data)), dtype(dtype), shape(shape), strides(strides) {}

int64_t Tensor::Extent() const {
  if (count() == 0) return 0;
  int64_t last = 0;
  for (int dim = 0; dim < rank(); ++dim) last += (shape[dim] - 1) * strides[dim];
  return last + 1;
}

bool Tensor::HasStrides(const Dims& wanted) const {
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape[dim] != 1 && strides[dim] != wanted[dim]) return false;
  }
  return true;
}

bool Tensor::IsAligned(int64_t bytes) const {
  return (data != nullptr ? reinterpret_cast<uintptr_t>(data) : offset) % bytes == 0;
}

Tensor Tensor::As(const Dims& new_shape, const Dims& new_strides) const {
  Tensor view = *this;
  if (!view) return view;
  view.shape = new_shape;
  view.strides = new_strides;
  return view;
}

Tensor Tensor::Transposed(int a, int b) const {
  Tensor view = *this;
  if (!view) return view;
  std::swap(view.shape[a], view.shape[b]);
  std::swap(view.strides[a], view.strides[b]);
  return view;
}

Tensor Tensor::MovedLast(int dim) const {
  Tensor view = *this;
  if (!view) return view;
  for (Dims* list : {&view.shape, &view.strides}) {
    std::rotate(list->begin() + dim, list->begin() + dim + 1, list->end());
  }
  return view;
}

Tensor Tensor::Narrowed(int dim, int64_t start, int64_t length) const {
  Tensor view = *this;
  if (!view) return view;
  Advance(view, start * strides[dim]);
  view.shape[dim] = length;
  return view;
}

Tensor Tensor::Selected(int dim, int64_t index) const {
  Tensor view = MovedLast(dim);
  if (!view) return view;
  Advance(view, index * strides[dim]);
  view.shape.pop_back();
  view.strides.pop_back();
  return view;
}

Tensor Tensor::Part(int part) const {
  Tensor view = *this;
  if (!view) return view;
  view.dtype = dtype == TENON_COMPLEX64 ? TENON_FLOAT32 : TENON_FLOAT64;
  Advance(view, part);
  for (int64_t& stride : view.strides) stride *= 2;
  return view;
}

}  // namespace tenon::drivers
