#ifndef TENON_DEVICE_DRIVER_DTYPES_H_
#define TENON_DEVICE_DRIVER_DTYPES_H_

#include <c10/core/ScalarType.h>
#include <tenon/driver.h>

#include <optional>

namespace tenon {

// Empty for a dtype that the ABI has no code for.
std::optional<TenonDtype> ToDriverDtype(c10::ScalarType dtype);

}  // namespace tenon

#endif  // TENON_DEVICE_DRIVER_DTYPES_H_
