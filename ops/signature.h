// What the routes need to know about an operator's arguments, worked out once from its schema.
#ifndef TENON_OPS_SIGNATURE_H_
#define TENON_OPS_SIGNATURE_H_

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tenon {

using Stack = std::vector<c10::IValue>;

struct Parameter {
  std::string name;
  bool written = false;
  bool is_out = false;
  bool is_generator = false;
  bool is_dtype = false;
  bool may_be_on_cpu = false;  // Whatever its shape. Any tensor that is only read may if 0-dim.
};

// "add" for "add.Tensor", "add_.Tensor" and "add.out".
std::string FamilyOf(std::string_view op);

struct Signature {
  explicit Signature(const c10::FunctionSchema& schema);

  std::span<c10::IValue> ArgumentsOn(Stack& stack) const {
    return std::span(stack).last(parameters.size());
  }
  // -1, or null, if there is no parameter of that name.
  int PositionOf(std::string_view parameter) const;
  c10::IValue* Find(Stack& stack, std::string_view parameter) const;
  // CUDA takes a 0-dim value to fill with from any device. True if this moved one to self's.
  bool BringValueToSelf(std::span<c10::IValue> arguments) const;
  // The one tenon device of a call. Throws if it mixes devices in a way that CUDA refuses.
  c10::Device DeviceOf(std::span<const c10::IValue> arguments) const;

  std::string name;
  std::string family;    // See FamilyOf. Empty for another library's operator.
  bool is_view = false;  // Whether a result may alias an argument that it does not write.
  // Whether it is known to write all of each out= argument, and to read none. Some operators leave
  // one alone, and another library's may add to it.
  bool overwrites_out = false;
  std::vector<Parameter> parameters;
  // For each result, the written argument that it is, or -1.
  std::vector<int> results;
  int fill_value = -1;  // The argument that BringValueToSelf looks at, if any.
};

// Calls `visit` for each defined tensor of an argument or result, in lists too.
template <typename Visit>
void ForEachTensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) {
      if (!element.isTensor() && !element.isNone() && !element.isList()) return;
      ForEachTensor(element, visit);
    }
  }
}

// `value`, with `change` applied to each defined tensor. A list is rebuilt, since the caller may
// share it.
c10::IValue MapTensors(const c10::IValue& value,
                       c10::function_ref<at::Tensor(const at::Tensor&)> change);

}  // namespace tenon

#endif  // TENON_OPS_SIGNATURE_H_
