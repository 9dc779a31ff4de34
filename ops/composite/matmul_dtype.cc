// Products of 16-bit matrices with a float32 result.
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>

#include "ops/composite/common.h"

namespace tenon {
namespace {

void CheckResultDtype(const Tensor& a, const Tensor& b, at::ScalarType result) {
  const at::ScalarType dtype = a.scalar_type();
  TORCH_CHECK(dtype == b.scalar_type(), "input dtypes must be the same, but got ", dtype, " and ",
              b.scalar_type());
  TORCH_CHECK(result == dtype || (result == at::kFloat && at::isReducedFloatingType(dtype)),
              "out_dtype must be the inputs' dtype, or float32 for 16-bit inputs, but got ", result,
              " for ", dtype);
}

template <auto product>
Tensor ProductAs(const Tensor& a, const Tensor& b, at::ScalarType dtype) {
  CheckResultDtype(a, b, dtype);
  return product(a.to(dtype), b.to(dtype));
}

template <auto product>
Tensor AddProductAs(const Tensor& bias, const Tensor& a, const Tensor& b, at::ScalarType dtype,
                    const at::Scalar& beta, const at::Scalar& alpha) {
  CheckResultDtype(a, b, dtype);
  return product(bias.to(dtype), a.to(dtype), b.to(dtype), beta, alpha);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  WithOutOverload<ProductAs<at::_ops::mm::call>>(m, "mm.dtype", "mm.dtype_out");
  WithOutOverload<ProductAs<at::_ops::bmm::call>>(m, "bmm.dtype", "bmm.dtype_out");
  WithOutOverload<AddProductAs<at::_ops::addmm::call>>(m, "addmm.dtype", "addmm.dtype_out");
  WithOutOverload<AddProductAs<at::_ops::baddbmm::call>>(m, "baddbmm.dtype", "baddbmm.dtype_out");
}

}  // namespace
}  // namespace tenon
