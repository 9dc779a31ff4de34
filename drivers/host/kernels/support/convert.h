#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_CONVERT_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_CONVERT_H_

#include <cstddef>

#include "tenon/driver.h"

namespace tenon::host {

// Copies `count` dense elements between equal dtypes, or between float32 and a 16-bit float.
// Narrowing rounds to nearest even.
void Convert(void* to, TenonDtype to_dtype, const void* from, TenonDtype from_dtype, size_t count);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_CONVERT_H_
