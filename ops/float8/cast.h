// The ABI sends float8 to just two kernels. So ToDriverDtype, and with it KernelCall, know nothing
// of it, and every other adapter declines it.
#ifndef TENON_OPS_FLOAT8_CAST_H_
#define TENON_OPS_FLOAT8_CAST_H_

#include <ATen/core/Tensor.h>

#include "ops/kernel_call.h"

namespace tenon {

// As call.In, but it also describes the float8 dtypes that the driver's minor has.
const TenonTensor* DescribeFloat8(KernelCall& call, const at::Tensor& tensor);

// to = from, of one shape and apart, where either has an 8-bit float. False if no kernel takes it.
bool CastFloat8(const at::Tensor& to, const at::Tensor& from);

}  // namespace tenon

#endif  // TENON_OPS_FLOAT8_CAST_H_
