// What the general kernels work on: named operands, and a piece of code that uses those names.
#ifndef TENON_PORTABLE_GENERAL_OPERAND_H_
#define TENON_PORTABLE_GENERAL_OPERAND_H_

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "portable/runtime/call.h"

namespace tenon::portable {

using Triple = std::array<int64_t, 3>;

// T is the type of the call's arithmetic: float, double or i64. A view is broadcast to the shape
// that the kernel runs over, and the code gets the element at hand.
struct Operand {
  enum Kind : uint8_t { kIn, kIndex, kRef, kPosition, kNumber, kLong, kTriple, kFault, kDefine };

  bool moves() const { return kind <= kPosition; }

  Kind kind;
  std::string_view name;
  View view;
  double real = 0;
  Triple integers{};
  TenonMemory* record = nullptr;
};
using Operands = std::vector<Operand>;

// The element, as a T.
inline Operand In(std::string_view name, const View& view) { return {Operand::kIn, name, view}; }
// The element, as an i64.
inline Operand Index(std::string_view name, const View& view) {
  return {Operand::kIndex, name, view};
}
// A `Ref` to the element, through which `get` and `put` reach it and its neighbours.
inline Operand Ref(std::string_view name, const View& view) { return {Operand::kRef, name, view}; }
// The element's offset in a tensor of these sizes and strides, as an i64.
inline Operand Position(std::string_view name, const Dims& shape, const Dims& strides) {
  return {Operand::kPosition, name, View(nullptr, TENON_INT64, shape, strides)};
}
// Its number in row-major order.
inline Operand Position(std::string_view name, const Dims& shape) {
  return Position(name, shape, drivers::DenseStrides(shape));
}
// Its coordinate in one dimension, which may count from the end.
Operand Coordinate(std::string_view name, const Dims& shape, int dim);

// A T that is the same for all elements.
Operand Number(std::string_view name, double value);
Operand Number(std::string_view name, const TenonScalar& value);
inline Operand Long(std::string_view name, int64_t value) {
  return {Operand::kLong, name, {}, 0, {value}};
}
inline Operand Longs(std::string_view name, const Triple& values) {
  return {Operand::kTriple, name, {}, 0, values};
}
// In, or a number in place of a view that is absent.
inline Operand InOr(std::string_view name, const View& view, double otherwise) {
  return view ? In(name, view) : Number(name, otherwise);
}
// A macro. Each value makes another program.
inline Operand Define(std::string_view name, int64_t value) {
  return {Operand::kDefine, name, {}, 0, {value}};
}

// `fault`, for `report(fault, a, b)`. The next wait then fails, with a and b for each "{}".
Operand Fault(Call& call, TenonStatus status, std::string_view message);
// `fault`, for `in_range`.
Operand BadIndex(Call& call);

// What is done for each element.
struct Code {
  std::string statements;
  std::string_view file;     // Of portable/source, with functions that the statements call.
  std::string_view section;  // If set, a macro that chooses a BODY of the file, to run instead.
};
// Stores an expression's value in the operand `out`.
inline Code Formula(std::string_view expression, std::string_view file = {}) {
  return {std::string("put(out, 0, narrow(").append(expression).append(", compute));"), file};
}
inline Code Body(std::string_view file, std::string_view section) { return {{}, file, section}; }

// The dtype that elements of `dtype` are added in.
constexpr TenonDtype Wide(TenonDtype dtype) {
  if (dtype == TENON_FLOAT64 || dtype == TENON_COMPLEX128) return TENON_FLOAT64;
  return dtype <= TENON_INT64 ? TENON_INT64 : TENON_FLOAT32;
}

constexpr int64_t CeilDiv(int64_t count, int64_t by) { return (count + by - 1) / by; }

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_GENERAL_OPERAND_H_
