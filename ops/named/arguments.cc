#include "ops/named/arguments.h"

#include <algorithm>

#include "device/driver/dtypes.h"

namespace tenon {

using c10::TypeKind;

bool ArgumentList::AddAll(const c10::FunctionSchema& schema, Arguments arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (!Add(*argument.real_type(), arguments[i], Writes(argument))) return false;
  }
  return true;
}

bool ArgumentList::Append(TenonArgument argument) {
  argument.size = sizeof(argument);
  list_.push_back(Keep(argument));
  return true;
}

bool ArgumentList::Add(const c10::Type& declared, const c10::IValue& value, bool written) {
  const c10::Type& type =
      declared.kind() == TypeKind::OptionalType ? *declared.containedTypes()[0] : declared;
  if (type.kind() == TypeKind::GeneratorType) return AddGenerator(value);
  if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) return Append({});
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    return tensor.layout() == at::kStrided && tensor.dim() <= TENON_MAX_RANK &&
           AddTensor(tensor, written);
  }
  if (value.isString()) return Append({.string = value.toStringRef().c_str()});
  if (value.isList()) {
    const c10::Type& element = *type.containedTypes()[0];
    if (element.kind() == TypeKind::SymIntType) return AddSizes(value);
    if (element.kind() == TypeKind::IntType || element.kind() == TypeKind::BoolType) {
      return AddNumbers(value);
    }
    return AddNumbers(std::ssize(value.toListRef())) &&
           std::ranges::all_of(value.toListRef(),
                               [&](const auto& each) { return Add(element, each, written); });
  }
  // torch's own numbers for these may change between its releases.
  if (type.kind() == TypeKind::LayoutType || type.kind() == TypeKind::MemoryFormatType) {
    return false;
  }
  if (type.kind() == TypeKind::ScalarTypeType) {
    const std::optional<TenonDtype> dtype = ToDriverDtype(value.toScalarType());
    return dtype.has_value() && AddNumbers(*dtype);
  }
  return type.kind() == TypeKind::SymIntType ? AddSizes(value) : AddNumbers(value);
}

// A symbol becomes its present value, to which the graph is then specialised.
bool ArgumentList::AddNumbers(const c10::IValue& value) {
  if (value.isList()) {
    const c10::ArrayRef<c10::IValue> values = value.toListRef();
    auto* integers = Keep<int64_t>(0, values.size() + 1);
    std::ranges::transform(values, integers,
                           [](const c10::IValue& each) { return each.toScalar().toLong(); });
    return Append({.integers = integers, .integer_count = std::ssize(values)});
  }
  if (!value.isScalar()) return false;
  const c10::Scalar number = value.toScalar();
  if (number.type() == c10::kUInt64) return false;
  const bool whole = number.isIntegral(/*includeBool=*/true);
  const c10::complex<double> parts = number.toComplexDouble();
  const TenonDtype fraction = number.isComplex() ? TENON_COMPLEX128 : TENON_FLOAT64;
  return Append({.scalar = Keep(TenonScalar{.size = sizeof(TenonScalar),
                                            .dtype = whole ? TENON_INT64 : fraction,
                                            .integer = whole ? number.toLong() : 0,
                                            .real = parts.real(),
                                            .imaginary = parts.imag()})});
}

}  // namespace tenon
