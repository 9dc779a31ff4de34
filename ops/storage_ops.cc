// Operators that allocate, or only change how a tensor views its storage.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <limits>

#include "device/memory/allocator.h"
#include "ops/tensors.h"

namespace tenon {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

bool FillsUninitializedMemory() {
  const at::Context& context = at::globalContext();
  return context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory();
}

// What torch.use_deterministic_algorithms promises for memory that nothing has written.
void FillUninitialized(const at::Tensor& tensor, size_t first_byte) {
  const auto first = int64_t((first_byte + tensor.itemsize() - 1) / tensor.itemsize());
  const auto count = int64_t(tensor.storage().nbytes() / tensor.itemsize()) - first;
  if (count <= 0) return;
  const at::Tensor fresh = tensor.as_strided({count}, {1}, first);
  const at::ScalarType dtype = tensor.scalar_type();
  if (tensor.is_floating_point() || tensor.is_complex()) {
    fresh.fill_(std::numeric_limits<double>::quiet_NaN());
  } else if (dtype == at::kBool) {
    fresh.fill_(true);
  } else if (at::isIntegralType(dtype, /*includeBool=*/false)) {
    const size_t unused_bits = 64 - 8 * tensor.itemsize() + (at::isSignedType(dtype) ? 1 : 0);
    fresh.fill_(std::numeric_limits<uint64_t>::max() >> unused_bits);
  }
}

template <typename Make>
at::Tensor Allocated(std::optional<at::Layout> layout, std::optional<at::Device> device,
                     std::optional<bool> pin_memory, const Make& make) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  TORCH_CHECK_NOT_IMPLEMENTED(layout.value_or(at::kStrided) == at::kStrided, "The ", kTenon,
                              " device has no tensors of layout ", *layout, ".");
  const c10::DeviceGuard guard(device.value_or(at::Device(kTenon)));
  at::Tensor tensor = make();
  if (FillsUninitializedMemory()) FillUninitialized(tensor, 0);
  return tensor;
}

at::Tensor Empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  return Allocated(layout, device, pin_memory, [&] {
    return at::detail::empty_generic(size, DeviceAllocator(), kKeys, c10::dtype_or_default(dtype),
                                     format);
  });
}

at::Tensor EmptyStrided(at::IntArrayRef size, at::IntArrayRef stride,
                        std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                        std::optional<at::Device> device, std::optional<bool> pin_memory) {
  return Allocated(layout, device, pin_memory, [&] {
    return at::detail::empty_strided_generic(size, stride, DeviceAllocator(), kKeys,
                                             c10::dtype_or_default(dtype));
  });
}

// With no strides the tensor is contiguous. The storage grows first, so that a failure to allocate
// leaves the tensor as it was.
void Reshape(const at::Tensor& self, at::IntArrayRef size, at::IntArrayRef stride, int64_t offset) {
  at::detail::check_size_nonnegative(size);
  const size_t needed =
      stride.empty() ? at::detail::computeStorageNbytesContiguous(size, self.itemsize(), offset)
                     : at::detail::computeStorageNbytes(size, stride, self.itemsize(), offset);
  if (c10::multiply_integers(size) != 0 && needed > self.storage().nbytes()) {
    const c10::DeviceGuard guard(self.device());
    ResizeStorage(self.storage(), needed);
  }
  c10::TensorImpl* impl = self.unsafeGetTensorImpl();
  if (stride.empty()) {
    impl->set_sizes_contiguous(size);
  } else {
    impl->set_sizes_and_strides(size, stride);
  }
  impl->set_storage_offset(offset);
}

const at::Tensor& Resize(const at::Tensor& self, at::IntArrayRef size,
                         std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format ", *format);
  const size_t old_bytes = self.storage().nbytes();
  if (self.sizes() != size) Reshape(self, size, {}, self.storage_offset());
  if (format.has_value()) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  if (FillsUninitializedMemory()) FillUninitialized(self, old_bytes);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): ATen's signature.
}

at::Tensor& SetStorage(at::Tensor& self, at::Storage source, int64_t offset, at::IntArrayRef size,
                       at::IntArrayRef stride) {
  at::native::checkSetStorage(self, std::move(source), offset, size, stride);
  Reshape(self, size, stride, offset);
  return self;
}

at::Tensor& SetEmpty(at::Tensor& self) {
  at::Storage empty(at::Storage::use_byte_size_t(), 0,
                    Allocate(0, Stream::Current(self.device().index())), DeviceAllocator(), true);
  return SetStorage(self, std::move(empty), 0, {0}, {});
}

void RecordTensorStream(at::Tensor& self, c10::Stream stream) {
  RecordStream(self.storage().data_ptr(), Stream(stream));
}

// torch leaves PrivateUse1 out of the backends whose tensors can swap their data. Module.to() would
// then make new Parameters, which silently unties shared weights.
bool CanSwapData(const at::Tensor& self, const at::Tensor& from) {
  const auto ordinary = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || OnTenon(tensor)) && !tensor.is_nested() && !tensor.is_quantized() &&
           !tensor.key_set().has(c10::DispatchKey::Python);
  };
  return (ordinary(self) && ordinary(from) && self.layout() == from.layout()) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", TORCH_FN(Empty));
  m.impl("empty_strided", TORCH_FN(EmptyStrided));
  m.impl("resize_", TORCH_FN(Resize));
  m.impl("set_", TORCH_FN(SetEmpty));
  m.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", TORCH_FN(SetStorage));
  m.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  m.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  m.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  m.impl("view", TORCH_FN(at::native::view));
  m.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  m.impl("unfold", TORCH_FN(at::native::unfold));
  m.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  m.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  m.impl("record_stream", TORCH_FN(RecordTensorStream));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(CanSwapData));
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, m) {
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(CanSwapData));
}

}  // namespace
}  // namespace tenon
