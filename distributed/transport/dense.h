// From the user's tensors to the contiguous ones that a transport takes.
#ifndef TENON_DISTRIBUTED_TRANSPORT_DENSE_H_
#define TENON_DISTRIBUTED_TRANSPORT_DENSE_H_

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <utility>

#include "device/memory/shared_bytes.h"
#include "ops/tensors.h"

namespace tenon {

inline bool IsDense(const at::Tensor& tensor, c10::Device device) {
  return tensor.device() == device && !tensor.is_sparse() && tensor.is_contiguous() &&
         !tensor.is_conj() && !tensor.is_neg();
}

// Where a result for `tensor` can be written: the tensor itself, if it is dense.
inline at::Tensor DenseOutput(const at::Tensor& tensor, c10::Device device) {
  return IsDense(tensor, device) ? tensor
                                 : at::empty(tensor.sizes(), tensor.options().device(device));
}

// Does nothing where `from` is the DenseOutput or the Dense of `to` and needed no copy.
inline at::Tensor Assign(const at::Tensor& to, const at::Tensor& from) {
  return to.is_same(from) ? to : to.copy_(from);
}

inline at::Tensor Dense(const at::Tensor& tensor, c10::Device device) {
  return Assign(DenseOutput(tensor, device), tensor);
}

// A tensor with no tie to autograd or Python, which another thread can drop without the GIL.
inline at::Tensor DetachedAlias(c10::Storage storage, c10::ScalarType dtype, c10::IntArrayRef sizes,
                                c10::IntArrayRef strides, int64_t offset) {
  const c10::DispatchKey key = c10::computeDispatchKey(dtype, c10::kStrided, storage.device());
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(dtype));
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return alias;
}

// A dense tensor's bytes in one dimension. `dtype` is no wider than its own.
inline at::Tensor Flat(const at::Tensor& dense, c10::ScalarType dtype) {
  const auto ratio = static_cast<int64_t>(dense.itemsize() / c10::elementSize(dtype));
  return DetachedAlias(dense.storage(), dtype, {dense.numel() * ratio}, {1},
                       dense.storage_offset() * ratio);
}

inline at::Tensor Flat(const at::Tensor& dense) { return Flat(dense, dense.scalar_type()); }

// An alias for use after the call has returned. It shares ownership of the device's memory block,
// because FSDP's resize_(0) frees that under any reference to the storage.
inline at::Tensor Retain(const at::Tensor& tensor) {
  if (tensor.is_sparse()) return tensor;
  Materialize(tensor);
  c10::Storage storage = tensor.storage();
  if (OnTenon(tensor) && tensor.numel() != 0) storage = ShareBytes(storage);
  at::Tensor alias = DetachedAlias(std::move(storage), tensor.scalar_type(), tensor.sizes(),
                                   tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_DENSE_H_
