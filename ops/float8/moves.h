// An operator that only moves elements can move 8-bit floats as bytes, on a driver of any minor.
#ifndef TENON_OPS_FLOAT8_MOVES_H_
#define TENON_OPS_FLOAT8_MOVES_H_

#include <ATen/core/function_schema.h>

#include "ops/adapter.h"

namespace tenon {

// For such an operator, an adapter that gives `adapter` uint8 views. For any other, `adapter`.
Adapter MovingFloat8AsBytes(const c10::FunctionSchema& schema, Adapter adapter);

}  // namespace tenon

#endif  // TENON_OPS_FLOAT8_MOVES_H_
