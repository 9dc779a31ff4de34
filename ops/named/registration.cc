#include "ops/named/registration.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <memory>

#include "device/driver/errors.h"
#include "device/driver/loader.h"
#include "ops/named/aten.h"
#include "ops/named/call.h"
#include "ops/stats.h"

namespace tenon {
namespace {

using c10::DispatchKey;

Arguments ArgumentsOf(const c10::OperatorHandle& op, const Stack& stack) {
  return Arguments(stack).last(op.schema().arguments().size());
}

// torch.ops.<driver>.<name>
class OwnOperator final : public c10::OperatorKernel {
 public:
  explicit OwnOperator(NamedKernelEntry kernel)
      : kernel_(std::move(kernel)),
        signature_(kernel_.schema),
        counter_(OpCounter::Of(signature_.name)) {}

  void operator()(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*keys*/, Stack* stack) {
    const auto start = OpCounter::Clock::now();
    const Arguments arguments = signature_.ArgumentsOn(*stack);
    const c10::Device device = signature_.DeviceOf(arguments);
    const c10::DeviceGuard guard(device);
    if (std::ranges::any_of(WrittenTensors(kernel_.schema, arguments), &at::Tensor::numel)) {
      const char* obstacle = kernel_.Run(arguments, device, counter_.name());
      TORCH_CHECK_NOT_IMPLEMENTED(obstacle == nullptr, signature_.name, " cannot run: ", obstacle,
                                  ".");
      counter_.Count(Route::kDriver, start);
    }
    ReturnWritten(signature_, *stack);
  }

 private:
  NamedKernelEntry kernel_;
  Signature signature_;
  OpCounter& counter_;
};

void RefuseGradients(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  TORCH_CHECK(!AnyTensor(ArgumentsOf(op, *stack), NeedsGradient), op.operator_name(),
              " has no derivative, but an argument requires one. Call it under torch.no_grad(), or "
              "from a torch.autograd.Function.");
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

void NoteWrites(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  BumpVersions(op.schema(), ArgumentsOf(op, *stack));
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

void WriteNothing(const c10::OperatorHandle& op, Stack* stack) {
  ReturnWritten(Signature(op.schema()), *stack);
}

void DefineOperator(torch::Library& library, const char* text, NamedKernelEntry kernel) {
  using torch::CppFunction;
  const std::string name = c10::toString(kernel.schema.operator_name());
  library.def(text);
  kernel.schema.setNamespaceIfNotSet(LoadedDriver()->name.c_str());
  library.impl(name.c_str(), DispatchKey::PrivateUse1,
               CppFunction::makeFromBoxedFunctor(std::make_unique<OwnOperator>(std::move(kernel))));
  library.impl(name.c_str(), DispatchKey::Meta, CppFunction::makeFromBoxedFunction<WriteNothing>());
  library.impl(name.c_str(), DispatchKey::ADInplaceOrView,
               CppFunction::makeFromBoxedFunction<NoteWrites>());
  library.impl(name.c_str(), DispatchKey::Autograd,
               CppFunction::makeFromBoxedFunction<RefuseGradients>());
}

void Register(const TenonNamedKernel& named) {
  TORCH_CHECK(named.run, "it has no function");
  NamedKernelEntry kernel{torch::jit::parseSchema(named.schema, /*allow_typevars=*/false),
                          named.run};
  RequireWrittenResults(kernel.schema);
  if (kernel.schema.name().starts_with("aten::")) return ServeAten(std::move(kernel));
  static auto& library =
      *new torch::Library(torch::Library::FRAGMENT, LoadedDriver()->name, {}, __FILE__, __LINE__);
  DefineOperator(library, named.schema, std::move(kernel));
}

}  // namespace

void RegisterNamedKernels() {
  const Driver* driver = LoadedDriver();
  if (driver == nullptr || driver->kernels.named == nullptr) return;
  std::vector<const TenonNamedKernel*> kernels;
  for (const TenonNamedKernel* const* each = driver->kernels.named; *each != nullptr; ++each) {
    if ((*each)->size >= offsetof(TenonNamedKernel, run) + sizeof(void*) && (*each)->schema) {
      kernels.push_back(*each);
    } else {
      TORCH_WARN("A named kernel of the ", driver->name, " driver lacks its size or its schema.");
    }
  }
  // A kernel for an in-place operator goes in front of the one for its out= overload.
  std::ranges::stable_partition(kernels, [](const TenonNamedKernel* kernel) {
    const std::string_view schema = kernel->schema;
    return !schema.substr(0, schema.find_first_of(".(")).ends_with('_');
  });
  for (const TenonNamedKernel* kernel : kernels) {
    try {
      Register(*kernel);
    } catch (const std::exception& error) {
      TORCH_WARN("The ", driver->name, " driver's kernel `", kernel->schema,
                 "` is not used: ", MessageOf(error));
    }
  }
}

}  // namespace tenon
