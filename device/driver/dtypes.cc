#include "device/driver/dtypes.h"

#include <utility>

#include "device/driver/abi_growth.h"
#include "device/driver/loader.h"

namespace tenon {

std::optional<TenonDtype> ToDriverDtype(c10::ScalarType dtype) {
  static constexpr std::pair<c10::ScalarType, TenonDtype> kCodes[] = {
      {c10::kFloat, TENON_FLOAT32},
      {c10::kBFloat16, TENON_BFLOAT16},
      {c10::kHalf, TENON_FLOAT16},
      {c10::kLong, TENON_INT64},
      {c10::kBool, TENON_BOOL},
      {c10::kByte, TENON_UINT8},
      {c10::kChar, TENON_INT8},
      {c10::kShort, TENON_INT16},
      {c10::kInt, TENON_INT32},
      {c10::kDouble, TENON_FLOAT64},
      {c10::kComplexFloat, TENON_COMPLEX64},
      {c10::kComplexDouble, TENON_COMPLEX128}};
  const Driver* driver = LoadedDriver();
  for (const auto& [ours, theirs] : kCodes) {
    if (ours == dtype && (!driver || MinorHasDtype(driver->abi_minor, theirs))) return theirs;
  }
  return std::nullopt;
}

}  // namespace tenon
