#ifndef TENON_DRIVERS_COMMON_DTYPES_H_
#define TENON_DRIVERS_COMMON_DTYPES_H_

#include <cstdint>

#include "tenon/driver.h"

namespace tenon::drivers {

// Bytes in one element, or 0 for an unknown dtype.
constexpr int64_t ElementSize(TenonDtype dtype) {
  switch (dtype) {
    case TENON_BOOL:
    case TENON_UINT8:
    case TENON_INT8:
    case TENON_FLOAT8_E4M3:
    case TENON_FLOAT8_E5M2:
      return 1;
    case TENON_INT16:
    case TENON_FLOAT16:
    case TENON_BFLOAT16:
      return 2;
    case TENON_INT32:
    case TENON_FLOAT32:
      return 4;
    case TENON_INT64:
    case TENON_FLOAT64:
    case TENON_COMPLEX64:
      return 8;
    case TENON_COMPLEX128:
      return 16;
    default:
      return 0;
  }
}

constexpr bool IsHalf(TenonDtype dtype) {
  return dtype == TENON_FLOAT16 || dtype == TENON_BFLOAT16;
}

constexpr bool IsFloat8(TenonDtype dtype) {
  return dtype == TENON_FLOAT8_E4M3 || dtype == TENON_FLOAT8_E5M2;
}

// Of the dtypes that arithmetic takes, and so not the 8-bit floats.
constexpr bool IsFloating(TenonDtype dtype) {
  return IsHalf(dtype) || dtype == TENON_FLOAT32 || dtype == TENON_FLOAT64;
}

constexpr bool IsComplex(TenonDtype dtype) {
  return dtype == TENON_COMPLEX64 || dtype == TENON_COMPLEX128;
}

}  // namespace tenon::drivers

#endif  // TENON_DRIVERS_COMMON_DTYPES_H_
