#include "ops/named/aten.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <memory>

#include "device/driver/current_device.h"
#include "device/driver/loader.h"
#include "ops/ignore_warnings.h"
#include "ops/result_shapes.h"
#include "ops/stats.h"

namespace tenon {
namespace {

using c10::DispatchKey;
using Parameters = std::span<const c10::Argument>;

// Whether a kernel that does not take this argument can serve a call on `device` with that value.
bool GoesWithoutSaying(const c10::Argument& parameter, const c10::IValue& value,
                       c10::Device device) {
  if (value.isTensor()) return !value.toTensor().defined();
  if (value.isDevice()) {
    return value.toDevice().type() == kTenon &&
           ResolveDevice(value.toDevice().index()) == device.index();
  }
  if (parameter.name() == "layout" && value.isInt()) return value.toLayout() == at::kStrided;
  if (parameter.name() == "pin_memory" && value.isBool()) return !value.toBool();
  return value == *parameter.default_value();
}

// Whether it returns new tensors, and nothing else.
bool Allocates(const c10::FunctionSchema& schema) {
  const auto is_new = [](const c10::Argument& result) {
    return !result.alias_info() && (*result.type() == *c10::TensorType::get() ||
                                    *result.type() == *c10::ListType::ofTensors());
  };
  return !schema.is_mutable() && std::ranges::all_of(schema.returns(), is_new);
}

// A kernel, and the ATen operator that it names. Arguments are matched by name, so a kernel keeps
// working where torch has added one with a default: it then gets only the calls that leave that.
class Match {
 public:
  Match(NamedKernelEntry kernel, const c10::OperatorHandle& op)
      : kernel_(std::move(kernel)), op_(op) {
    const c10::FunctionSchema& ours = op.schema();
    const bool allocates = Allocates(ours);
    size_t results = 0;
    for (const c10::Argument& theirs : kernel_.schema.arguments()) {
      if (allocates && Writes(theirs)) {
        TORCH_CHECK(
            results < ours.returns().size() && *ours.returns()[results].type() == *theirs.type(),
            "its argument `", theirs.name(), "` is no result of this torch's ", ours);
        sources_.emplace_back(ours.arguments().size() + results++);
        continue;
      }
      const std::optional<int> index = ours.argumentIndexWithName(theirs.name());
      TORCH_CHECK(index ? *ours.arguments()[*index].type() == *theirs.type() &&
                              Writes(ours.arguments()[*index]) == Writes(theirs)
                        : theirs.default_value().has_value() && !Writes(theirs),
                  "its argument `", theirs.name(), "` does not fit this torch's ", ours);
      sources_.push_back(index);
    }
    TORCH_CHECK(!allocates || results == ours.returns().size(),
                "it lacks an argument for a result of this torch's ", ours);
    for (int index = 0; const c10::Argument& argument : ours.arguments()) {
      if (!kernel_.schema.argumentIndexWithName(argument.name())) {
        TORCH_CHECK(argument.default_value() && !Writes(argument), "it lacks the argument `",
                    argument.name(), "` of this torch's ", ours);
        omitted_.push_back(index);
      }
      ++index;
    }
  }

  // `arguments` are the operator's, and then the results that it would allocate.
  bool Run(Arguments arguments, c10::Device device, const char* label) const {
    for (const int index : omitted_) {
      if (!GoesWithoutSaying(op_.schema().arguments()[index], arguments[index], device))
        return false;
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

// Whether autograd follows the parts of the operator's composite kernel. It stops doing so once the
// device has a kernel, even for `linear` and `matmul`, whose own derivatives no route can run.
bool DecomposesForAutograd(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         (!op.hasKernelForDispatchKey(DispatchKey::PrivateUse1) ||
          op.hasKernelForDispatchKey(DispatchKey::AutogradPrivateUse1));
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
    c10::Device device = kTenon;
    try {
      device = signature_.DeviceOf(given);
    } catch (const c10::Error&) {
      return false;  // Some operators do take tensors of another device, as zeros_like does.
    }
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
    for (size_t i = 0; form_ != Form::kFunctional && i < arguments.size(); ++i) {
      const c10::Argument& parameter = match_.op().schema().arguments()[i];
      const bool may_resize = form_ == Form::kItself && parameter.is_out();
      if (Writes(parameter) && !Conform(arguments[i], *result++, may_resize)) return false;
    }
    if (!match_.Run(arguments, device, counter_.name())) return false;

    // torch counts the writes itself only for an operator that returns what it wrote.
    if (decomposes_ || op.schema().returns().empty()) BumpVersions(op.schema(), given);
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
  const IgnoreWarnings quiet;
  const c10::WarningUtils::WarnAlways always;
  // Autograd's first: its kernel stops being the composite one once the device has its own.
  for (const DispatchKey key : {DispatchKey::AutogradPrivateUse1, DispatchKey::PrivateUse1}) {
    if (key != DispatchKey::PrivateUse1 && !DecomposesForAutograd(op)) continue;
    auto kernel = std::make_unique<AtenOperator>(op, form, match, model,
                                                 op.getComputedKernelForDispatchKey(key));
    library.impl(c10::toString(op.operator_name()).c_str(), key,
                 torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
}

// These allocate, change a tensor's layout or move it between devices, which is level 1's work.
bool IsTheCoresOwn(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  return op.hasTag(at::Tag::inplace_view) || name.starts_with("aten::empty") ||
         name.starts_with("aten::_copy_from") || name == "aten::copy_" || name == "aten::_to_copy";
}

}  // namespace

void ServeAten(NamedKernelEntry kernel) {
  const c10::OperatorName name = kernel.schema.operator_name();
  const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
  TORCH_CHECK(op.has_value(), "this torch has no operator ", name);
  TORCH_CHECK(!IsTheCoresOwn(*op), "only Tenon can serve ", name);
  const Match match(std::move(kernel), *op);
  if (Allocates(op->schema())) return PutInFront(*op, Form::kFunctional, match, *op);
  RequireWrittenResults(op->schema());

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

}  // namespace tenon
