// Small facts about strided tensors that the routes share.
#ifndef TENON_OPS_TENSORS_H_
#define TENON_OPS_TENSORS_H_

#include <ATen/core/TensorBase.h>
#include <c10/core/DeviceGuard.h>

#include <cstddef>

#include "device/memory/allocator.h"
#include "device/memory/transfer.h"
#include "device/stream/late_failures.h"
#include "device/torch_compat.h"

namespace tenon {

inline bool OnTenon(const at::TensorBase& tensor) { return tensor.is_privateuseone(); }

// The bytes of its storage from a tensor's first element to the end of its last.
struct Span {
  size_t begin, end;

  size_t bytes() const { return end - begin; }
};

// Throws if the storage does not hold them, as after FSDP has freed a parameter's. Every route asks
// this of the tensors that it touches, so it is also where a thread meets a spoiled one.
inline Span SpanOf(const at::TensorBase& tensor) {
  if (tensor.numel() == 0) return {0, 0};
  const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  size_t last = tensor.storage_offset();
  for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
  const Span span{tensor.storage_offset() * tensor.itemsize(), (last + 1) * tensor.itemsize()};
  TORCH_CHECK(span.end <= tensor.storage().nbytes(), "A tensor of shape ", sizes, " on ",
              tensor.device(), " needs ", span.end, " bytes, but its storage has ",
              tensor.storage().nbytes(), ". Was the storage freed with resize_(0)?");
  if (CallerMayBeOwed()) NoteUse(tensor.storage().data());
  return span;
}

// Gives a copy-on-write storage bytes of its own. That moves them, so do it for every tensor that a
// call writes before taking the address of any.
inline void Materialize(const at::TensorBase& tensor) {
  if (!IsLazy(*tensor.storage().unsafeGetStorageImpl())) return;
  // The copy is allocated on the current device.
  const c10::DeviceGuard guard(tensor.device());
  tensor.storage().mutable_data();
}

// For a tensor that work on its device's current stream is about to write.
inline void NoteWrite(const at::TensorBase& tensor) {
  if (OnTenon(tensor)) NoteWrite(tensor.storage().data(), Stream::Current(tensor.device().index()));
}

// Where the first element is. Before writing there, call `Materialize`, as `PlaceToWrite` does.
inline Place PlaceOf(const at::TensorBase& tensor) {
  return Place{tensor.device(), const_cast<void*>(tensor.storage().data())} + SpanOf(tensor).begin;
}

inline Place PlaceToWrite(const at::TensorBase& tensor) {
  Materialize(tensor);
  NoteWrite(tensor);
  return PlaceOf(tensor);
}

}  // namespace tenon

#endif  // TENON_OPS_TENSORS_H_
