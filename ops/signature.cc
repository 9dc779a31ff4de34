#include "ops/signature.h"

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "device/driver/current_device.h"
#include "device/driver/loader.h"

namespace tenon {
namespace {

using OperatorArgument = std::pair<std::string_view, std::string_view>;

// Arguments that the kernel writes although its schema does not say so.
constexpr OperatorArgument kWrittenUnannounced[] = {
    {"aten::native_batch_norm", "running_mean"},
    {"aten::native_batch_norm", "running_var"},
    {"aten::batch_norm_update_stats", "running_mean"},
    {"aten::batch_norm_update_stats", "running_var"},
};

// Arguments that CUDA's kernels take on the CPU. Index lists are recognised by their type.
constexpr OperatorArgument kMayBeOnCpu[] = {
    {"aten::bernoulli_", "p"},
    {"aten::_ctc_loss", "input_lengths"},
    {"aten::_ctc_loss", "target_lengths"},
    {"aten::_ctc_loss_backward", "input_lengths"},
    {"aten::_ctc_loss_backward", "target_lengths"},
    {"aten::_foreach_addcdiv", "scalars"},
    {"aten::_foreach_addcdiv_", "scalars"},
    {"aten::_foreach_addcmul", "scalars"},
    {"aten::_foreach_addcmul_", "scalars"},
    {"aten::_fused_adagrad_", "lr"},
    {"aten::_fused_adam_", "lr"},
    {"aten::_fused_adamw_", "lr"},
    {"aten::_fused_sgd_", "lr"},
    {"aten::_nested_from_padded", "cpu_nested_shape_example"},
    {"aten::_nested_view_from_buffer", "nested_size"},
    {"aten::_nested_view_from_buffer", "nested_strides"},
    {"aten::_nested_view_from_buffer", "offsets"},
};

constexpr OperatorArgument kFillValues[] = {
    {"aten::fill_", "value"},
    {"aten::index_fill_", "value"},
    {"aten::masked_fill_", "value"},
    {"aten::_index_put_impl_", "values"},
};

bool Lists(std::span<const OperatorArgument> table, const OperatorArgument& wanted) {
  return std::ranges::find(table, wanted) != table.end();
}

bool IsWritten(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

}  // namespace

std::string FamilyOf(std::string_view op) {
  op = op.substr(0, op.find('.'));
  return std::string(op.ends_with('_') ? op.substr(0, op.size() - 1) : op);
}

c10::IValue MapTensors(const c10::IValue& value,
                       c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  list.reserve(value.toListRef().size());
  for (const c10::IValue& element : value.toListRef()) list.push_back(MapTensors(element, change));
  return list;
}

Signature::Signature(const c10::FunctionSchema& schema)
    : name(c10::toString(schema.operator_name())) {
  constexpr std::string_view kAten = "aten::";
  if (name.starts_with(kAten)) family = FamilyOf(name.substr(kAten.size()));
  const std::vector<c10::Argument>& arguments = schema.arguments();
  for (const c10::Argument& argument : arguments) {
    const OperatorArgument key(schema.name(), argument.name());
    const std::string type = argument.type()->str();
    if (type == "Tensor" && Lists(kFillValues, key)) fill_value = int(parameters.size());
    parameters.push_back({.name = argument.name(),
                          .written = IsWritten(argument) || Lists(kWrittenUnannounced, key),
                          .is_out = argument.is_out(),
                          .is_generator = type.starts_with("Generator"),
                          .is_dtype = argument.real_type()->str().starts_with("ScalarType"),
                          .may_be_on_cpu = type == "Tensor?[]" || Lists(kMayBeOnCpu, key)});
  }
  for (const c10::Argument& result : schema.returns()) {
    const auto same = std::ranges::find_if(arguments, [&](const c10::Argument& argument) {
      return IsWritten(result) && IsWritten(argument) &&
             argument.alias_info()->beforeSets() == result.alias_info()->beforeSets();
    });
    is_view |= result.alias_info() != nullptr && !IsWritten(result);
    results.push_back(same != arguments.end() ? int(same - arguments.begin()) : -1);
  }
}

int Signature::PositionOf(std::string_view parameter) const {
  const auto found = std::ranges::find(parameters, parameter, &Parameter::name);
  return found != parameters.end() ? int(found - parameters.begin()) : -1;
}

c10::IValue* Signature::Find(Stack& stack, std::string_view parameter) const {
  const int position = PositionOf(parameter);
  return position >= 0 ? &ArgumentsOn(stack)[position] : nullptr;
}

bool Signature::BringValueToSelf(std::span<c10::IValue> arguments) const {
  if (fill_value < 0) return false;
  const at::Tensor &self = arguments[0].toTensor(), &value = arguments[fill_value].toTensor();
  if (value.dim() != 0 || value.is_cpu() || value.device() == self.device()) return false;
  arguments[fill_value] = value.to(self.device());
  return true;
}

c10::Device Signature::DeviceOf(std::span<const c10::IValue> arguments) const {
  using Sighting = std::pair<c10::Device, const Parameter*>;
  std::optional<Sighting> first, stranger;
  const auto see = [&](c10::Device device, const Parameter& parameter) {
    if (device.type() == kTenon && !first.has_value()) {
      first = {{kTenon, ResolveDevice(device.index())}, &parameter};
    } else if (!stranger.has_value() && (!first.has_value() || device != first->first)) {
      stranger = {device, &parameter};
    }
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& parameter = parameters[i];
    ForEachTensor(arguments[i], [&](const at::Tensor& tensor) {
      const bool exempt = parameter.may_be_on_cpu || (tensor.dim() == 0 && !parameter.written);
      if (!tensor.is_cpu() || !exempt) see(tensor.device(), parameter);
    });
  }
  // A factory has no tensor to go by.
  for (size_t i = 0; i < arguments.size() && !first.has_value(); ++i) {
    if (arguments[i].isDevice()) see(arguments[i].toDevice(), parameters[i]);
  }
  TORCH_CHECK(first.has_value(), name, ": Expected a 'cpu' device type for generator but found ",
              "'", kTenon, "'. A generator must be of the same kind as the tensors.");
  TORCH_CHECK(!stranger.has_value(), name, ": Expected all tensors to be on the same device, but '",
              first->second->name, "' is on ", first->first, " and '", stranger->second->name,
              "' is on ", stranger->first, ". Move one of them with .to(device).");
  return first->first;
}

}  // namespace tenon
