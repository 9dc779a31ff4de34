#include "ops/registration.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string_view>

#include "device/driver/loader.h"
#include "ops/adapter.h"
#include "ops/fallback/borrowed_arithmetic.h"
#include "ops/fallback/widen.h"
#include "ops/float8/moves.h"
#include "ops/named/registration.h"
#include "ops/portable/table.h"
#include "ops/portable_route.h"
#include "ops/router.h"

namespace tenon {
namespace {

using c10::DispatchKey;

// These have only a composite kernel, which works for the CPU and refuses other devices.
constexpr std::string_view kCompositesForCpuOnly[] = {
    "convolution", "_convolution", "convolution_backward", "mode.values", "conj_physical_"};

// torch 2.11 has no CPU kernel for it, but cpu_defects.cc has.
constexpr std::string_view kComposedOnCpu = "_scaled_mm_v2";

// These reach elements only through other operators, so the CPU's kernel can take the device's
// tensors as they are.
constexpr const char* kSparseBookkeeping[] = {"_sparse_coo_tensor_with_dims",
                                              "_sparse_coo_tensor_with_dims_and_tensors",
                                              "empty.memory_format",
                                              "empty_like",
                                              "_indices",
                                              "_values",
                                              "indices",
                                              "values",
                                              "_nnz",
                                              "sparse_dim",
                                              "dense_dim",
                                              "_dimI",
                                              "_dimV",
                                              "is_coalesced",
                                              "_coalesced_",
                                              "sparse_resize_",
                                              "sparse_resize_and_clear_",
                                              "resize_as_sparse_",
                                              "copy_",
                                              "copy_sparse_to_sparse_",
                                              "clone",
                                              "zero_"};
constexpr const char* kNestedBookkeeping[] = {"_nested_tensor_size",
                                              "_nested_tensor_strides",
                                              "_nested_tensor_storage_offsets",
                                              "_to_copy",
                                              "empty_like",
                                              "randn_like",
                                              "native_dropout",
                                              "values"};

std::string ShortName(const c10::OperatorName& name) {
  return c10::toString(name).substr(std::strlen("aten::"));
}

std::optional<DispatchKey> CompositeKey(const c10::OperatorHandle& op) {
  for (const DispatchKey key :
       {DispatchKey::CompositeExplicitAutogradNonFunctional, DispatchKey::CompositeExplicitAutograd,
        DispatchKey::CompositeImplicitAutograd}) {
    if (op.hasKernelForDispatchKey(key)) return key;
  }
  return std::nullopt;
}

// Makes its router at the first call, which keeps the import short.
class RoutedOperator final : public c10::OperatorKernel {
 public:
  RoutedOperator(DispatchKey next, Adapter adapter) : next_(next), adapter_(std::move(adapter)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    std::call_once(once_, [&] { router_.emplace(op, next_, std::move(adapter_)); });
    router_->Run(op, *stack);
  }

 private:
  DispatchKey next_;
  Adapter adapter_;
  std::once_flag once_;
  std::optional<Router> router_;
};

// For operators that other libraries define, and for sparse and nested tensors. Such an operator
// can be removed and defined anew, so nothing about it is kept.
template <DispatchKey cpu_key>
void Fallback(const c10::OperatorHandle& op, Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      op.hasComputedKernelForDispatchKey(cpu_key), op.operator_name(), " cannot run on the ",
      kTenon, " device: it has no kernel for it, and no ", cpu_key, " kernel to use instead.");
  Router(op, cpu_key).Run(op, *stack);
}

// What the dispatcher chooses for an operator that has no kernel for the device.
void CompositeOrFallback(const c10::OperatorHandle& op, Stack* stack) {
  const std::optional<DispatchKey> composite = CompositeKey(op);
  if (composite.has_value()) return op.callBoxedForDispatchKey(*composite, *stack);
  Fallback<DispatchKey::CPU>(op, stack);
}

template <DispatchKey cpu_key>
void CpuKernelAsItIs(const c10::OperatorHandle& op, Stack* stack) {
  // A new sparse tensor's parts are made on the current device.
  std::optional<c10::Device> device;
  for (const c10::IValue& value : std::span(*stack).last(op.schema().arguments().size())) {
    if (value.isDevice()) device = value.toDevice();
    if (value.isTensor() && !device.has_value()) device = value.toTensor().device();
  }
  const c10::OptionalDeviceGuard guard(device);
  op.redispatchBoxed(c10::DispatchKeySet(cpu_key), stack);
}

// Composite kernels that refuse 16 bits on any device but CUDA, as torch.fft's do, or that keep a
// long sum in them between two of their parts.
bool NeedsWideParts(const std::string& name) {
  constexpr std::string_view kFamilies[] = {"_trilinear", "cdist",     "conv_tbc",
                                            "ctc_loss",   "logsumexp", "nanmean"};
  return name.starts_with("fft_") || std::ranges::count(kFamilies, FamilyOf(name)) != 0;
}

// An implicit composite runs above autograd, which keeps the conversions differentiable.
void WidenedComposite(const c10::OperatorHandle& op, Stack* stack) {
  const Signature signature(op.schema());
  RunWidenedIfNeeded(op, signature, WidenRule(signature), *stack,
                     [&] { op.callBoxedForDispatchKey(*CompositeKey(op), *stack); });
}

GeneralRoute CpuRouteOf(const char* op) {
  const c10::OperatorHandle handle =
      *c10::Dispatcher::singleton().findSchema(torch::jit::parseName(std::string("aten::") + op));
  return [handle, router = Router(handle, DispatchKey::CPU)](Stack& stack) {
    router.Run(handle, stack);
  };
}

// Registrations last as long as their library, so these are never destroyed.
torch::Library& NewLibrary(const char* name_space, DispatchKey key) {
  static auto& libraries = *new std::deque<torch::Library>;
  return libraries.emplace_back(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

template <DispatchKey key, DispatchKey cpu_key>
void RegisterLayout(std::span<const char* const> bookkeeping) {
  NewLibrary("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<Fallback<cpu_key>>());
  torch::Library& library = NewLibrary("aten", key);
  for (const char* name : bookkeeping) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<CpuKernelAsItIs<cpu_key>>());
  }
  if (key == DispatchKey::PrivateUse1) return;
  // A composite kernel outranks the fallback, and is written for strided tensors.
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNamesForDispatchKey(cpu_key)) {
    const c10::OperatorHandle op = *dispatcher.findOp(name);
    if (!name.name.starts_with("aten::") || op.hasKernelForDispatchKey(key)) continue;
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(
                     std::make_unique<RoutedOperator>(cpu_key, nullptr)));
  }
}

// Each operator's adapters, as one that tries them in turn.
std::map<std::string, Adapter> UsableAdapters(const std::vector<c10::OperatorName>& names) {
  std::map<std::string, Adapter> usable;
  for (const auto& [name, entry] : Adapters()) {
    if (DriverHas(entry.needs) || HasCompiler()) usable[name] = entry.adapter;
  }
  if (!HasCompiler()) return usable;
  for (const c10::OperatorName& full_name : names) {
    const c10::OperatorHandle op = *c10::Dispatcher::singleton().findOp(full_name);
    // Autograd differentiates an implicit composite through its parts.
    if (!op.hasSchema() || op.hasKernelForDispatchKey(DispatchKey::PrivateUse1) ||
        (CompositeKey(op) == DispatchKey::CompositeImplicitAutograd &&
         !op.hasKernelForDispatchKey(DispatchKey::CPU))) {
      continue;
    }
    Adapter first = PortableAdapterFor(op.schema());
    if (!first) continue;
    const std::string name = ShortName(full_name);
    Adapter second = std::exchange(usable[name], first);
    if (!second) continue;
    // The driver's own kernel comes first. Otherwise this one does, since it takes fewer launches.
    if (DriverHas(Adapters().at(name).needs)) std::swap(first, second);
    usable[name] = [first, second](std::span<const c10::IValue> arguments, Stack& results) {
      return first(arguments, results) || second(arguments, results);
    };
  }
  return usable;
}

// Each ATen operator is registered by name, because a composite kernel outranks the fallback, and
// many of those round differently from the CPU's own kernel or refuse its layouts.
void RegisterByName() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorName> names = dispatcher.getAllOpNames();
  std::erase_if(names,
                [](const c10::OperatorName& each) { return !each.name.starts_with("aten::"); });
  std::map<std::string, Adapter> adapters = UsableAdapters(names);
  std::set<std::string> adapted_families;
  for (const auto& [name, adapter] : adapters) adapted_families.insert(FamilyOf(name));
  torch::Library& library = NewLibrary("aten", DispatchKey::PrivateUse1);
  torch::Library& autograd = NewLibrary("aten", DispatchKey::AutogradPrivateUse1);
  for (const c10::OperatorName& full_name : names) {
    const c10::OperatorHandle op = *dispatcher.findOp(full_name);
    if (op.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) continue;
    const std::string name = ShortName(full_name);
    const std::optional<DispatchKey> composite = CompositeKey(op);
    if (NeedsWideParts(name) && composite.has_value()) {
      const auto widened = [] {
        return torch::CppFunction::makeFromBoxedFunction<WidenedComposite>();
      };
      library.impl(name.c_str(), widened());
      if (composite == DispatchKey::CompositeImplicitAutograd)
        autograd.impl(name.c_str(), widened());
      continue;
    }
    Adapter adapter;
    if (auto entry = adapters.extract(name)) {
      adapter = MovingFloat8AsBytes(op.schema(), std::move(entry.mapped()));
    }
    const bool on_cpu = op.hasKernelForDispatchKey(DispatchKey::CPU) ||
                        std::ranges::count(kCompositesForCpuOnly, name) != 0 ||
                        FamilyOf(name) == kComposedOnCpu;
    // A structured operator's composite kernel reaches the adapter of its out= overload.
    const bool structured = composite == DispatchKey::CompositeExplicitAutogradNonFunctional;
    const bool by_parts = !on_cpu || (structured && adapted_families.contains(FamilyOf(name)));
    if (!adapter && by_parts) continue;
    const DispatchKey next = by_parts ? composite.value_or(DispatchKey::CPU) : DispatchKey::CPU;
    library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                   std::make_unique<RoutedOperator>(next, std::move(adapter))));
  }
  TORCH_INTERNAL_ASSERT(adapters.empty(), "aten::", adapters.begin()->first,
                        " has an adapter, but does not exist or has a kernel of its own");
}

}  // namespace

void RegisterOperators() {
  const Driver* driver = LoadedDriver();
  if (driver != nullptr && driver->host_addressable && !DriverHas(TENON_KERNEL(elementwise)) &&
      !HasCompiler()) {
    RegisterBorrowedArithmetic(CpuRouteOf);
  }
  RegisterByName();
  RegisterLayout<DispatchKey::PrivateUse1, DispatchKey::CPU>({});
  RegisterLayout<DispatchKey::SparsePrivateUse1, DispatchKey::SparseCPU>(kSparseBookkeeping);
  RegisterLayout<DispatchKey::NestedTensorPrivateUse1, DispatchKey::NestedTensorCPU>(
      kNestedBookkeeping);
  RegisterNamedKernels(CompositeOrFallback);
}

}  // namespace tenon
