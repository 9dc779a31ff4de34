#include "ops/fallback/cpu_route.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <utility>

#include "device/generator.h"
#include "device/stream/trace.h"
#include "ops/fallback/borrowed_memory.h"
#include "ops/fallback/mirror.h"
#include "ops/tensors.h"

namespace tenon {
namespace {

using c10::DispatchKey;

at::SparseTensorImpl& SparseImpl(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

bool IsPlain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested();
}

// Makes `to` like `from`, but with its indices and values passed through `convert`.
template <typename Convert>
void ConvertSparse(const at::Tensor& to, const at::Tensor& from, const Convert& convert) {
  const at::SparseTensorImpl& source = SparseImpl(from);
  at::SparseTensorImpl& target = SparseImpl(to);
  target.raw_resize_(source.sparse_dim(), source.dense_dim(), from.sizes());
  target.set_indices_and_values_unsafe(convert(source.indices()), convert(source.values()));
  target.set_coalesced(source.coalesced());
}

// Sparse and nested tensors are made of strided ones, which are what gets mirrored.
class Arguments {
 public:
  explicit Arguments(Stream stream) : mirror(stream) {}

  at::Tensor ToHost(const at::Tensor& tensor, Access access) {
    if (!OnTenon(tensor)) return tensor;
    const auto convert = [&](const at::Tensor& part) {
      return at::Tensor(mirror.Add(part, access));
    };
    if (IsPlain(tensor)) return convert(tensor);
    for (const Composite& known : composites_) {
      if (known.device.is_same(tensor) && known.access == access) return known.host;
    }
    at::Tensor host = Rebuild(tensor, DispatchKey::SparseCPU, convert);
    composites_.push_back({tensor, host, access});
    return host;
  }

  void Commit() {
    mirror.Commit();
    for (const Composite& pair : composites_) {
      if (pair.access == Access::kRead || !pair.host.is_sparse()) continue;
      ConvertSparse(pair.device, pair.host, [&](const at::Tensor& part) { return ToDevice(part); });
    }
  }

  at::Tensor ToDevice(const at::Tensor& result) {
    if (IsPlain(result)) {
      TORCH_CHECK_NOT_IMPLEMENTED(!result.is_quantized(), "The ", kTenon,
                                  " device has no quantized tensors.");
      return mirror.ToDevice(result);
    }
    for (const Composite& known : composites_) {
      if (known.host.is_same(result)) return known.device;
    }
    return Rebuild(result, DispatchKey::SparsePrivateUse1,
                   [&](const at::Tensor& part) { return ToDevice(part); });
  }

  Mirror mirror;

 private:
  struct Composite {
    at::Tensor device, host;
    Access access;
  };

  template <typename Convert>
  static at::Tensor Rebuild(const at::Tensor& tensor, DispatchKey sparse_key,
                            const Convert& convert) {
    if (tensor.is_nested()) {
      const auto* nested = at::native::get_nested_tensor_impl(tensor);
      return at::detail::make_tensor<at::native::NestedTensorImpl>(
          convert(nested->get_unsafe_storage_as_tensor()), nested->get_nested_sizes(),
          nested->get_nested_strides(), nested->get_storage_offsets());
    }
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.is_sparse(), "The ", kTenon,
                                " device has strided and sparse COO ",
                                "tensors, but none of layout ", tensor.layout(), ".");
    at::Tensor rebuilt = at::detail::make_tensor<at::SparseTensorImpl>(
        c10::DispatchKeySet(sparse_key), tensor.dtype());
    ConvertSparse(rebuilt, tensor, convert);
    return rebuilt;
  }

  std::vector<Composite> composites_;
};

void MaterializeParts(const at::Tensor& tensor) {
  if (!tensor.is_sparse()) {
    if (tensor.has_storage()) Materialize(tensor);
    return;
  }
  Materialize(SparseImpl(tensor).indices());
  Materialize(SparseImpl(tensor).values());
}

}  // namespace

void RunOnCpu(const Signature& signature, OpCounter& counter, Stream stream, Stack& stack,
              c10::function_ref<void()> run) {
  Arguments arguments(stream);
  const bool borrows = arguments.mirror.borrows();
  if (!borrows) counter.AllowStaging();
  const TracedWork traced(stream, counter.name(),
                          borrows ? WorkKind::kBorrowed : WorkKind::kStaged);
  const auto start = OpCounter::Clock::now();
  const std::span<c10::IValue> given = signature.ArgumentsOn(stack);
  for (size_t i = 0; i < given.size(); ++i) {
    if (signature.parameters[i].written) ForEachTensor(given[i], MaterializeParts);
  }
  std::optional<c10::Device> destination;
  for (size_t i = 0; i < given.size(); ++i) {
    c10::IValue& value = given[i];
    const Parameter& parameter = signature.parameters[i];
    if (parameter.is_generator) {
      value = DrawCpuGenerator(value.toOptional<at::Generator>(), stream.device_index());
    } else if (value.isDevice()) {
      if (parameter.name == "device") destination = value.toDevice();
      if (value.toDevice().type() == kTenon) value = c10::Device(c10::kCPU);
    } else {
      const bool overwritten = parameter.is_out && signature.overwrites_out && value.isTensor() &&
                               IsPlain(value.toTensor());
      const Access access = overwritten         ? Access::kOverwrite
                            : parameter.written ? Access::kReadWrite
                                                : Access::kRead;
      value =
          MapTensors(value, [&](const at::Tensor& each) { return arguments.ToHost(each, access); });
    }
  }
  arguments.mirror.Load();
  {
    // What the kernel calls in turn must not be cast by an enclosing torch.autocast("cpu").
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    std::optional<BorrowedMemoryScope> results_on_device;
    if (borrows) results_on_device.emplace(stream);
    run();
  }
  arguments.Commit();
  for (c10::IValue& result : std::span(stack).last(signature.results.size())) {
    result = MapTensors(result, [&](const at::Tensor& each) {
      const at::Tensor returned = arguments.ToDevice(each);
      return destination.has_value() ? returned.to(*destination) : returned;
    });
  }
  counter.Count(borrows ? Route::kBorrowed : Route::kStaged, start,
                borrows ? 0 : arguments.mirror.bytes_moved());
}

}  // namespace tenon
