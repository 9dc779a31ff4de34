#include "drivers/cuda/kernels/support/portable.h"

namespace tenon::cuda {
namespace {

void Update(Call& call, int32_t op, const Tensor& out, const TenonOperand& with) {
  Descriptors of;
  const TenonOperand own{sizeof(TenonOperand), of(out)};
  RunPortable(call, &TenonKernels::elementwise,
              {.op = op, .compute = Widened(out.dtype), .out = own.tensor, .x = &own, .y = &with});
}

}  // namespace

const TenonTensor* Descriptors::operator()(const Tensor& tensor) {
  if (!tensor) return nullptr;
  auto& [own, buffer, described] = kept_.emplace_back(tensor);
  // Any address will do as a handle, since a kernel gets it as a plain pointer.
  buffer = {sizeof(TenonBuffer), 0, reinterpret_cast<TenonMemory*>(own.data), 0, own.data};
  described = {sizeof(TenonTensor), &buffer,          own.dtype,
               own.rank(),          own.shape.data(), own.strides.data()};
  return &described;
}

void Copy(Call& call, const Tensor& out, const Tensor& in) {
  Descriptors of;
  RunPortable(call, &TenonKernels::cast, {.out = of(out), .in = of(in)});
}

void DivideBy(Call& call, const Tensor& out, double divisor) {
  const TenonScalar by{.size = sizeof(TenonScalar), .dtype = TENON_FLOAT64, .real = divisor};
  Update(call, TENON_DIV, out, {sizeof(TenonOperand), nullptr, &by});
}

void Sum(Call& call, const Tensor& out, const Tensor& in) {
  Descriptors of;
  RunPortable(call, &TenonKernels::reduce, {.op = TENON_REDUCE_SUM, .out = of(out), .in = of(in)});
}

}  // namespace tenon::cuda
