#include "portable/general/operand.h"

#include <cmath>

namespace tenon::portable {

Operand Coordinate(std::string_view name, const Dims& shape, int dim) {
  Dims strides(shape.size());
  strides[dim < 0 ? dim + shape.size() : dim] = 1;
  return Position(name, shape, strides);
}

Operand Number(std::string_view name, double value) {
  const int64_t whole = std::abs(value) < 0x1p63 ? static_cast<int64_t>(value) : 0;
  return {Operand::kNumber, name, {}, value, {whole}};
}

Operand Number(std::string_view name, const TenonScalar& value) {
  Operand number = Number(name, value.real);
  if (value.dtype == TENON_INT64) number.integers[0] = value.integer;
  return number;
}

Operand Fault(Call& call, TenonStatus status, std::string_view message) {
  const FaultSite site = call.faults().NewSite(status, message);
  return {Operand::kFault, "fault", {}, 0, {site.offset, site.stamp, site.kind}, site.memory};
}

Operand BadIndex(Call& call) {
  return Fault(call, TENON_BAD_INDEX, "index {} is out of bounds for a dimension of size {}");
}

}  // namespace tenon::portable
