#include "ops/named_kernels.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <algorithm>
#include <memory>

#include "device/driver.h"
#include "ops/named_call.h"
#include "ops/result_shapes.h"
#include "ops/stats.h"

namespace tenon {
namespace {

using c10::DispatchKey;
using Arguments = std::span<const c10::IValue>;
using Parameters = std::span<const c10::Argument>;

template <typename Test>
bool AnyTensor(Arguments arguments, const Test& test) {
  bool found = false;
  for (const c10::IValue& argument : arguments) {
    ForEachTensor(argument, [&](const at::Tensor& tensor) { found = found || test(tensor); });
  }
  return found;
}

bool NeedsGradient(const at::Tensor& tensor) {
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

Arguments ArgumentsOf(const c10::OperatorHandle& op, const Stack& stack) {
  return Arguments(stack).last(op.schema().arguments().size());
}

// Autograd notices by these that a tensor which it saved has changed.
void BumpVersions(const c10::OperatorHandle& op, const Stack& stack) {
  for (const at::Tensor& tensor : WrittenTensors(op.schema(), ArgumentsOf(op, stack))) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

// Replaces the arguments on `stack` with the written ones that the operator returns.
void ReturnWritten(const Signature& signature, Stack& stack) {
  const std::span<c10::IValue> arguments = signature.ArgumentsOn(stack);
  Stack results;
  for (const int argument : signature.results) results.push_back(arguments[argument]);
  stack.resize(stack.size() - arguments.size());
  std::ranges::move(results, std::back_inserter(stack));
}

void RequireWrittenResults(const c10::FunctionSchema& schema) {
  TORCH_CHECK(std::ranges::any_of(schema.arguments(), Writes) &&
                  std::ranges::count(Signature(schema).results, -1) == 0,
              "a named kernel must write its results to arguments, marked as in `Tensor(a!) out`, "
              "and return only those");
}

template <typename Functor, typename... Parts>
torch::CppFunction Boxed(Parts&&... parts) {
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<Functor>(std::forward<Parts>(parts)...));
}

// ---- The driver's own operators ----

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
  BumpVersions(op, *stack);
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

void WriteNothing(const c10::OperatorHandle& op, Stack* stack) {
  ReturnWritten(Signature(op.schema()), *stack);
}

void DefineOperator(torch::Library& library, const char* text, NamedKernelEntry kernel) {
  using torch::CppFunction;
  const std::string name = c10::toString(kernel.schema.operator_name());
  library.def(text);
  kernel.schema.setNamespaceIfNotSet(FindDriver()->name.c_str());
  library.impl(name.c_str(), DispatchKey::PrivateUse1, Boxed<OwnOperator>(std::move(kernel)));
  library.impl(name.c_str(), DispatchKey::Meta, CppFunction::makeFromBoxedFunction<WriteNothing>());
  library.impl(name.c_str(), DispatchKey::ADInplaceOrView,
               CppFunction::makeFromBoxedFunction<NoteWrites>());
  library.impl(name.c_str(), DispatchKey::Autograd,
               CppFunction::makeFromBoxedFunction<RefuseGradients>());
}

// ---- ATen's operators ----

bool IsDefault(const c10::Argument& parameter, const c10::IValue& value) {
  const c10::IValue& usual = *parameter.default_value();
  return value.isTensor() ? !value.toTensor().defined() : value == usual;
}

// A kernel, and the ATen operator that it names. Arguments are matched by name, so that a kernel
// keeps working where torch has added one with a default: it then gets only the calls that use
// that.
class Match {
 public:
  Match(NamedKernelEntry kernel, const c10::OperatorHandle& op)
      : kernel_(std::move(kernel)), op_(op) {
    const c10::FunctionSchema& ours = op.schema();
    for (const c10::Argument& theirs : kernel_.schema.arguments()) {
      const std::optional<int> index = ours.argumentIndexWithName(theirs.name());
      TORCH_CHECK(index ? *ours.arguments()[*index].type() == *theirs.type() &&
                              Writes(ours.arguments()[*index]) == Writes(theirs)
                        : theirs.default_value().has_value() && !Writes(theirs),
                  "its argument `", theirs.name(), "` does not fit this torch's ", ours);
      sources_.push_back(index);
    }
    for (int index = 0; const c10::Argument& argument : ours.arguments()) {
      if (!kernel_.schema.argumentIndexWithName(argument.name())) {
        TORCH_CHECK(argument.default_value() && !Writes(argument), "it lacks the argument `",
                    argument.name(), "` of this torch's ", ours);
        omitted_.push_back(index);
      }
      ++index;
    }
  }

  // `arguments` are the operator's.
  bool Run(Arguments arguments, c10::Device device, const char* label) const {
    for (const int index : omitted_) {
      if (!IsDefault(op_.schema().arguments()[index], arguments[index])) return false;
    }
    Stack theirs;
    for (const std::optional<int>& source : sources_) {
      theirs.push_back(source ? arguments[*source]
                              : *kernel_.schema.arguments()[theirs.size()].default_value());
    }
    return kernel_.Run(theirs, device, label) == nullptr;
  }

  const c10::OperatorHandle& op() const { return op_; }

 private:
  NamedKernelEntry kernel_;
  c10::OperatorHandle op_;
  std::vector<std::optional<int>> sources_;
  std::vector<int> omitted_;
};

// Whether `given` can take results like `wanted`. An out= argument with no elements is resized.
bool Conform(const c10::IValue& given, const c10::IValue& wanted, bool may_resize) {
  if (given.isList() && wanted.isList()) {
    return std::ranges::equal(given.toListRef(), wanted.toListRef(),
                              [&](auto& a, auto& b) { return Conform(a, b, may_resize); });
  }
  if (!given.isTensor() || !wanted.isTensor()) return given.isNone() && wanted.isNone();
  const at::Tensor &tensor = given.toTensor(), &model = wanted.toTensor();
  if (!tensor.defined() || !model.defined()) return tensor.defined() == model.defined();
  if (tensor.scalar_type() != model.scalar_type()) return false;
  if (tensor.sizes() == model.sizes()) return true;
  if (!may_resize || tensor.numel() != 0) return false;
  tensor.resize_(model.sizes());
  if (model.is_non_overlapping_and_dense()) tensor.as_strided_(model.sizes(), model.strides());
  return true;
}

// How an operator stands to the one that the kernel names.
enum class Form { kItself, kFunctional, kInPlace };

// An operator with only a composite kernel has no derivative of its own: autograd follows its
// parts.
bool DecomposesForAutograd(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(DispatchKey::Autograd);
}

class AtenOperator final : public c10::OperatorKernel {
 public:
  // `model` is the operator to ask for shapes. It takes the first arguments of `op`, or all.
  AtenOperator(const c10::OperatorHandle& op, Form form, Match match,
               const c10::OperatorHandle& model, c10::SafeKernelFunction next)
      : signature_(op.schema()),
        counter_(OpCounter::Of(signature_.name)),
        form_(form),
        decomposes_(DecomposesForAutograd(op)),
        match_(std::move(match)),
        model_arguments_(model.schema().arguments().size()),
        shapes_(model),
        next_(std::move(next)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (!Serve(op, *stack)) next_.callBoxed(op, keys, stack);
  }

 private:
  bool Serve(const c10::OperatorHandle& op, Stack& stack) {
    const auto start = OpCounter::Clock::now();
    const Arguments given = signature_.ArgumentsOn(stack);
    const auto needs_parts = [](const at::Tensor& tensor) {
      return NeedsGradient(tensor) || at::isTensorSubclassLike(tensor);
    };
    if (decomposes_ && AnyTensor(given, needs_parts)) return false;
    const c10::Device device = signature_.DeviceOf(given);
    const c10::DeviceGuard guard(device);
    const std::optional<Stack> results = shapes_.For(given.first(model_arguments_));
    if (!results.has_value()) return false;

    Stack arguments(given.begin(), given.end());
    if (form_ == Form::kInPlace) arguments.push_back(given[0]);
    for (size_t i = 0; form_ == Form::kFunctional && i < results->size(); ++i) {
      arguments.push_back(MapTensors((*results)[i], [&](const at::Tensor& model) {
        return at::empty_strided(model.sizes(), model.strides(), model.options().device(device));
      }));
    }
    auto result = results->begin();
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::Argument& parameter = match_.op().schema().arguments()[i];
      const bool may_resize = form_ == Form::kItself && parameter.is_out();
      if (Writes(parameter) && !Conform(arguments[i], *result++, may_resize)) return false;
    }
    if (!match_.Run(arguments, device, counter_.name())) return false;

    if (decomposes_) BumpVersions(op, stack);
    if (form_ == Form::kFunctional) {
      stack.resize(stack.size() - given.size());
      stack.insert(stack.end(), arguments.end() - std::ssize(*results), arguments.end());
    } else {
      ReturnWritten(signature_, stack);
    }
    counter_.Count(Route::kDriver, start);
    return true;
  }

  Signature signature_;
  OpCounter& counter_;
  Form form_;
  bool decomposes_;
  Match match_;
  size_t model_arguments_;
  ResultShapes shapes_;
  c10::SafeKernelFunction next_;
};

// The overload of `name` that takes `inputs`, and writes the first `written` of them.
std::optional<c10::OperatorHandle> FindSibling(const std::string& name, Parameters inputs,
                                               int64_t written) {
  const auto same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  };
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  static const std::vector<c10::OperatorName> all = dispatcher.getAllOpNames();
  for (const c10::OperatorName& candidate : all) {
    if (candidate.name != name) continue;
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(candidate);
    if (!op.has_value()) continue;
    const Parameters arguments = op->schema().arguments();
    // A view has no results of its own to write.
    const auto aliased = std::ranges::count_if(arguments, &c10::Argument::alias_info);
    if (std::ranges::equal(arguments, inputs, same) && aliased == written &&
        std::ranges::all_of(arguments.first(written), Writes)) {
      return op;
    }
  }
  return std::nullopt;
}

void PutInFront(const c10::OperatorHandle& op, Form form, const Match& match,
                const c10::OperatorHandle& model) {
  // Registrations last as long as their library, so this is never destroyed.
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", {}, __FILE__, __LINE__);
  // torch warns of a second kernel, and only once: keep that one warning for the user's own.
  struct : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  const c10::WarningUtils::WarnAlways always;
  // Autograd's first: its kernel stops being the composite one once the device has its own.
  for (const DispatchKey key : {DispatchKey::AutogradPrivateUse1, DispatchKey::PrivateUse1}) {
    if (key != DispatchKey::PrivateUse1 && !DecomposesForAutograd(op)) continue;
    library.impl(
        c10::toString(op.operator_name()).c_str(), key,
        Boxed<AtenOperator>(op, form, match, model, op.getComputedKernelForDispatchKey(key)));
  }
}

// These change a tensor's layout or move it between devices, and a named kernel's call uses them.
bool IsTheCoresOwn(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::inplace_view) || op.schema().name() == "aten::copy_";
}

void ServeAten(NamedKernelEntry kernel) {
  const c10::OperatorName name = kernel.schema.operator_name();
  const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
  TORCH_CHECK(op.has_value(), "this torch has no operator ", name);
  TORCH_CHECK(!IsTheCoresOwn(*op), "only Tenon can serve ", name);
  RequireWrittenResults(op->schema());
  const Match match(std::move(kernel), *op);

  const Parameters all = op->schema().arguments();
  const Parameters inputs(all.begin(), std::ranges::find_if(all, &c10::Argument::is_out));
  const size_t outs = all.size() - inputs.size();
  std::optional<c10::OperatorHandle> functional;
  if (outs > 0 && std::ranges::none_of(inputs, Writes)) {
    functional = FindSibling(name.name, inputs, 0);
  }
  if (!functional.has_value() || functional->schema().returns().size() != outs) {
    return PutInFront(*op, Form::kItself, match, *op);
  }
  PutInFront(*op, Form::kItself, match, *functional);
  PutInFront(*functional, Form::kFunctional, match, *functional);
  if (outs != 1 || inputs.empty()) return;
  const std::optional<c10::OperatorHandle> in_place = FindSibling(name.name + "_", inputs, 1);
  if (in_place.has_value() && !IsTheCoresOwn(*in_place)) {
    PutInFront(*in_place, Form::kInPlace, match, *functional);
  }
}

void Register(const TenonNamedKernel& named) {
  TORCH_CHECK(named.run, "it has no function");
  NamedKernelEntry kernel{torch::jit::parseSchema(named.schema, /*allow_typevars=*/false),
                          named.run};
  RequireWrittenResults(kernel.schema);
  if (kernel.schema.name().starts_with("aten::")) return ServeAten(std::move(kernel));
  static auto& library =
      *new torch::Library(torch::Library::FRAGMENT, FindDriver()->name, {}, __FILE__, __LINE__);
  DefineOperator(library, named.schema, std::move(kernel));
}

}  // namespace

void RegisterNamedKernels() {
  const Driver* driver = FindDriver();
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
      const auto* ours = dynamic_cast<const c10::Error*>(&error);
      TORCH_WARN("The ", driver->name, " driver's kernel `", kernel->schema,
                 "` is not used: ", ours != nullptr ? ours->msg() : error.what());
    }
  }
}

}  // namespace tenon
