#include "ops/named/registration.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "device/driver/errors.h"
#include "device/driver/loader.h"
#include "ops/named/existing.h"
#include "ops/named/served.h"
#include "ops/named/shapes.h"
#include "sdk/extensions.h"

namespace tenon {
namespace {

using c10::DispatchKey;

std::vector<std::string>& with_shapes = *new std::vector<std::string>;
c10::SymInt (*new_traced_size)() = nullptr;

Arguments ArgumentsOf(const c10::OperatorHandle& op, const Stack& stack) {
  return Arguments(stack).last(op.schema().arguments().size());
}

void RequireNo(const char* obstacle, const std::string& op) {
  TORCH_CHECK_NOT_IMPLEMENTED(obstacle == nullptr, op, " cannot run: ", obstacle, ".");
}

// torch.ops.<driver>.<name>
class OwnOperator final : public c10::OperatorKernel {
 public:
  OwnOperator(NamedKernelEntry kernel, const c10::OperatorHandle& op)
      : kernel_(std::move(kernel)),
        signature_(kernel_.schema),
        counter_(OpCounter::Of(signature_.name)) {
    if (ReturnsNew(kernel_.schema) && !kernel_.gives_shapes()) shapes_.emplace(op);
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    const auto start = OpCounter::Clock::now();
    const Arguments arguments = signature_.ArgumentsOn(*stack);
    const c10::Device device = signature_.DeviceOf(arguments);
    const c10::DeviceGuard guard(device);
    Stack results;
    if (shapes_.has_value()) {
      TORCH_CHECK(op.hasKernelForDispatchKey(DispatchKey::Meta), signature_.name,
                  " has no function of shapes, so it needs one from torch.library.register_fake.");
      const std::optional<Stack> models = shapes_->For(arguments);
      TORCH_CHECK(models.has_value(), signature_.name,
                  ": its fake kernel refuses these arguments, ",
                  "or gives a size that depends on the data, which takes a function of shapes.");
      results = AllocateLike(*models, device);
    }
    RequireNo(kernel_.Run(arguments, results, device, counter_.name()), signature_.name);
    counter_.Count(Route::kDriver, start);
    Return(signature_, *stack, std::move(results));
  }

 private:
  NamedKernelEntry kernel_;
  Signature signature_;
  OpCounter& counter_;
  std::optional<ResultShapes> shapes_;
};

// The same operator on the meta device, where torch.compile traces it.
class OwnShapes final : public c10::OperatorKernel {
 public:
  explicit OwnShapes(NamedKernelEntry kernel)
      : kernel_(std::move(kernel)), signature_(kernel_.schema) {}

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/, Stack* stack) {
    const Arguments arguments = signature_.ArgumentsOn(*stack);
    TORCH_CHECK_NOT_IMPLEMENTED(
        AnyTensor(arguments, [](const at::Tensor& tensor) { return tensor.is_meta(); }),
        signature_.name, " needs strided tensors on the ", c10::get_privateuse1_backend(),
        " device.");
    const auto unknown = [&]() -> std::optional<c10::SymInt> {
      TORCH_CHECK(new_traced_size, signature_.name, " has a size that depends on the data.");
      return new_traced_size();
    };
    Shapes shapes;
    RequireNo(AskShapes(kernel_, arguments, unknown, shapes), signature_.name);
    Return(signature_, *stack, MakeResults(kernel_.schema, shapes, [](const Shape& shape) {
             return at::Tensor(
                 at::detail::empty_symint_meta(*shape.sizes, shape.dtype, {}, c10::kMeta, {}, {}));
           }));
  }

 private:
  NamedKernelEntry kernel_;
  Signature signature_;
};

void RefuseGradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  TORCH_CHECK(
      !AnyTensor(ArgumentsOf(op, *stack), NeedsGradient), op.operator_name(),
      " has no derivative, but an argument requires one. Call it under torch.no_grad(), or "
      "from a torch.autograd.Function",
      op.schema().is_mutable() ? "." : ", or give it one with torch.library.register_autograd.");
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

void Differentiate(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (!op.hasKernelForDispatchKey(DispatchKey::Autograd)) return RefuseGradients(op, keys, stack);
  // The kernel that register_autograd makes drops tangents, which then count as zeros.
  const auto has_tangent = [](const at::Tensor& tensor) { return tensor._fw_grad(0).defined(); };
  const bool dual = AnyTensor(ArgumentsOf(op, *stack), has_tangent);
  PassToAutograd(op, keys, stack);
  TORCH_CHECK_NOT_IMPLEMENTED(
      !dual || AnyTensor(Arguments(*stack).last(op.schema().returns().size()), has_tangent),
      op.operator_name(), " has no derivative for forward mode.");
}

void NoteWrites(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  BumpVersions(op.schema(), ArgumentsOf(op, *stack));
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

void WriteNothing(const c10::OperatorHandle& op, Stack* stack) {
  Return(Signature(op.schema()), *stack);
}

// torch.library registers a fake kernel for Meta and a gradient for Autograd, and objects if those
// keys are taken. So an operator that may get them uses other keys for its defaults.
void DefineOperator(const char* text, const NamedKernelEntry& kernel) {
  using torch::CppFunction;
  static auto& library =
      *new torch::Library(torch::Library::FRAGMENT, LoadedDriver()->name, {}, __FILE__, __LINE__);
  const c10::FunctionSchema& schema = kernel.schema;
  const std::string name = c10::toString(schema.operator_name());
  const auto implement = [&](DispatchKey key, CppFunction function) {
    library.impl(name.c_str(), key, std::move(function));
  };
  // Without this tag, the compiler would merge two calls, or run one again for the backward pass.
  std::vector<at::Tag> tags;
  if (std::ranges::any_of(Signature(schema).parameters, &Parameter::is_generator)) {
    tags.push_back(at::Tag::nondeterministic_seeded);
  }
  library.def(text, std::as_const(tags));
  const c10::OperatorHandle op = *c10::Dispatcher::singleton().findSchema(schema.operator_name());
  implement(DispatchKey::PrivateUse1,
            CppFunction::makeFromBoxedFunctor(std::make_unique<OwnOperator>(kernel, op)));
  if (kernel.gives_shapes()) {
    implement(DispatchKey::CompositeExplicitAutograd,
              CppFunction::makeFromBoxedFunctor(std::make_unique<OwnShapes>(kernel)));
    with_shapes.push_back(name);
  } else if (!ReturnsNew(schema)) {
    implement(DispatchKey::Meta, CppFunction::makeFromBoxedFunction<WriteNothing>());
  }
  if (schema.is_mutable()) {
    implement(DispatchKey::ADInplaceOrView, CppFunction::makeFromBoxedFunction<NoteWrites>());
    implement(DispatchKey::Autograd, CppFunction::makeFromBoxedFunction<RefuseGradients>());
    return;
  }
  for (const DispatchKey key : {DispatchKey::AutogradPrivateUse1, DispatchKey::AutogradMeta}) {
    implement(key, CppFunction::makeFromBoxedFunction<Differentiate>());
  }
}

// An entry of either list.
struct Listed {
  // The driver's own namespace goes without saying.
  std::string_view name() const {
    std::string_view text = extended.schema;
    const std::string own = LoadedDriver()->name + "::";
    if (text.starts_with(own)) text.remove_prefix(own.size());
    return text.substr(0, text.find('('));
  }

  TenonOperator extended;
  decltype(TenonNamedKernel::run) plain = nullptr;
};

void Register(const Listed& listed, UsualRoute usual) {
  TORCH_CHECK(listed.plain || listed.extended.run, "it has no function");
  NamedKernelEntry kernel{torch::jit::parseSchema(listed.extended.schema, /*allow_typevars=*/false),
                          listed.plain, listed.extended};
  if (ReturnsWritten(kernel.schema)) {
    kernel.extended.shapes = nullptr;
  } else {
    TORCH_CHECK(listed.plain == nullptr,
                "a named kernel must write its results to arguments, marked as in `Tensor(a!) "
                "out`, and return only those. One in the operators extension may return new ones");
    TORCH_CHECK(ReturnsNew(kernel.schema),
                "it must return either new tensors, or only arguments that it writes");
    TORCH_CHECK(kernel.gives_shapes() || !kernel.schema.is_mutable(),
                "it writes an argument and returns new tensors, so it needs a function of shapes");
  }
  const std::string& driver = LoadedDriver()->name;
  kernel.schema.setNamespaceIfNotSet(driver.c_str());
  if (kernel.schema.getNamespace() == driver) return DefineOperator(listed.extended.schema, kernel);
  // ABI 1.0 refused these, so such a kernel has never run, and its operator works without it.
  TORCH_CHECK(kernel.schema.getNamespace() == "aten" || LoadedDriver()->abi_minor >= 1,
              "to serve another library's operator, define TENON_ABI_MINOR as 1");
  ServeExisting(std::move(kernel), usual);
}

std::vector<Listed> ListKernels(const Driver& driver) {
  std::vector<Listed> kernels;
  const auto is_whole = [&](const auto* kernel) {
    using Kernel = std::remove_cvref_t<decltype(*kernel)>;
    if (kernel->size >= offsetof(Kernel, run) + sizeof(void*) && kernel->schema) return true;
    TORCH_WARN("A named kernel of the ", driver.name, " driver lacks its size or its schema.");
    return false;
  };
  for (const auto* each = driver.kernels.named; each != nullptr && *each != nullptr; ++each) {
    if (is_whole(*each)) kernels.push_back({{.schema = (*each)->schema}, (*each)->run});
  }
  const auto extension = FindExtension<TenonOperators>(driver.extensions, TENON_EXT_OPERATORS);
  for (const auto* each = extension ? extension->operators : nullptr; each && *each; ++each) {
    if (!is_whole(*each)) continue;
    Listed listed{};
    std::memcpy(&listed.extended, *each, std::min((*each)->size, sizeof(TenonOperator)));
    // A driver may list an operator in the other way too, for a Tenon that lacks the extension.
    std::erase_if(kernels, [&](const Listed& k) { return k.plain && k.name() == listed.name(); });
    kernels.push_back(listed);
  }
  return kernels;
}

}  // namespace

void RegisterNamedKernels(UsualRoute usual) {
  if (LoadedDriver() == nullptr) return;
  std::vector<Listed> kernels = ListKernels(*LoadedDriver());
  // A kernel for an in-place operator goes in front of the one for its out= overload.
  std::ranges::stable_partition(kernels, [](const Listed& kernel) {
    return !kernel.name().substr(0, kernel.name().find('.')).ends_with('_');
  });
  for (const Listed& kernel : kernels) {
    try {
      Register(kernel, usual);
    } catch (const std::exception& error) {
      WarnUnused(kernel.extended.schema, MessageOf(error));
    }
  }
}

std::vector<std::string> TraceNamedKernels(c10::SymInt (*new_size)()) {
  new_traced_size = new_size;
  return with_shapes;
}

}  // namespace tenon
