#include "ops/named/served.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "device/driver/dtypes.h"
#include "device/driver/loader.h"

namespace tenon {
namespace {

using c10::DispatchKey;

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

bool HasElements(const at::Tensor& tensor) { return tensor.numel() > 0; }

bool IsScattered(const at::Tensor& tensor) { return !tensor.is_contiguous(); }

bool ExpectsCounted(const NamedKernelEntry& kernel, const DataSizes& sizes) {
  return LoadedDriver()->abi_minor >= 1 || sizes.deciding == nullptr ||
         !kernel.schema.argumentIndexWithName(sizes.deciding).has_value();
}

}  // namespace

bool CanFindResults(const c10::OperatorHandle& op) {
  const auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  const bool composite = has(DispatchKey::CompositeExplicitAutogradNonFunctional) ||
                         has(DispatchKey::CompositeExplicitAutograd) ||
                         has(DispatchKey::CompositeImplicitAutograd);
  return has(DispatchKey::Meta) || (composite && !op.hasTag(at::Tag::dynamic_output_shape)) ||
         DataSizesOf(op.operator_name()) != nullptr;
}

ServedOperator::ServedOperator(const c10::OperatorHandle& op, Form form, Match match,
                               const c10::OperatorHandle& model, bool decomposes)
    : signature_(op.schema()),
      counter_(OpCounter::Of(signature_.name)),
      form_(form),
      decomposes_(decomposes),
      is_aten_(signature_.name.starts_with("aten::")),
      match_(std::move(match)),
      needs_models_(!match_.kernel().gives_shapes()),
      model_arguments_(model.schema().arguments().size()),
      data_sizes_(DataSizesOf(model.operator_name())),
      counts_(data_sizes_ != nullptr && ExpectsCounted(match_.kernel(), *data_sizes_)),
      shapes_(model),
      warned_(is_aten_ && !CanFindResults(model)) {
  // What is written in place has its size already, and only ATen's out= arguments may be resized.
  const bool resizes = std::ranges::any_of(signature_.parameters, &Parameter::is_out);
  if (form == Form::kItself) needs_models_ = is_aten_ && (resizes || CanFindResults(model));
}

void ServedOperator::Run(const c10::OperatorHandle& op, Stack& stack,
                         c10::function_ref<void()> next) {
  const Outcome outcome = Serve(op, stack);
  if (outcome == Outcome::kServed) return;
  next();
  // Only now is it clear that the arguments were right.
  if (outcome == Outcome::kResultsUnknown && !warned_.exchange(true)) {
    TORCH_WARN("The ", LoadedDriver()->name, " driver's kernel for ", signature_.name,
               " was passed over: ", kResultsUnknown);
  }
}

ServedOperator::Outcome ServedOperator::Serve(const c10::OperatorHandle& op, Stack& stack) {
  const auto start = OpCounter::Clock::now();
  const Arguments given = signature_.ArgumentsOn(stack);
  const auto needs_parts = [](const at::Tensor& tensor) {
    return NeedsGradient(tensor) || at::isTensorSubclassLike(tensor);
  };
  // Such a call would be declined, so its results are not worth finding.
  const auto is_unusual = [](const at::Tensor& tensor) {
    return tensor.layout() != at::kStrided || tensor.is_nested() ||
           !ToDriverDtype(tensor.scalar_type()).has_value();
  };
  if ((decomposes_ && AnyTensor(given, needs_parts)) || AnyTensor(given, is_unusual)) {
    return Outcome::kPassed;
  }
  c10::Device device = kTenon;
  try {
    device = signature_.DeviceOf(given);
  } catch (const c10::Error&) {
    return Outcome::kPassed;  // Some operators take tensors of another device, as zeros_like does.
  }
  if (!match_.Takes(given, device)) return Outcome::kPassed;
  const c10::DeviceGuard guard(device);

  Stack results;
  if (needs_models_) {
    const Arguments inputs = given.first(model_arguments_);
    std::optional<Stack> models = counts_ ? data_sizes_->find(inputs) : std::nullopt;
    const bool counted = models.has_value();
    // Such a kernel is promised contiguous results, but an out= argument may have any strides.
    if (counted && AnyTensor(given.subspan(model_arguments_), IsScattered)) return Outcome::kPassed;
    if (!counted) models = shapes_.For(inputs);
    if (!models.has_value()) return data_sizes_ ? Outcome::kPassed : Outcome::kResultsUnknown;
    // With nothing to compute, the next route still makes the checks that a meta kernel lacks.
    if (!counted && !AnyTensor(*models, HasElements)) return Outcome::kPassed;
    if (form_ == Form::kFunctional) results = AllocateLike(*models, device);
    if (form_ == Form::kInPlace) results.push_back(given[0]);
    auto model = models->begin();
    for (size_t i = 0; form_ != Form::kFunctional && i < given.size() + results.size(); ++i) {
      const c10::Argument& parameter = match_.schema().arguments()[i];
      const bool may_resize = form_ == Form::kItself && parameter.is_out();
      if (Writes(parameter) && !Conform(given[i < given.size() ? i : 0], *model++, may_resize)) {
        return Outcome::kPassed;
      }
    }
  } else if (form_ == Form::kItself &&
             !std::ranges::any_of(WrittenTensors(op.schema(), given), HasElements)) {
    return Outcome::kPassed;  // The library's own kernel may resize them.
  }
  if (!match_.Run(given, results, device, counter_.name())) return Outcome::kPassed;
  if (data_sizes_ != nullptr && data_sizes_->finish != nullptr) {
    if (form_ == Form::kItself) results.assign(given.begin() + model_arguments_, given.end());
    data_sizes_->finish(given, results);
  }

  // torch counts the writes itself only for an ATen operator that returns something.
  if (decomposes_ || !is_aten_ || op.schema().returns().empty()) BumpVersions(op.schema(), given);
  Return(signature_, stack, form_ == Form::kFunctional ? std::move(results) : Stack());
  counter_.Count(Route::kDriver, start);
  return Outcome::kServed;
}

void WarnUnused(std::string_view schema, std::string_view reason) {
  TORCH_WARN("The ", LoadedDriver()->name, " driver's kernel `", schema, "` is not used: ", reason);
}

}  // namespace tenon
