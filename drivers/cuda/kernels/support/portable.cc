#include "drivers/cuda/kernels/support/portable.h"

namespace tenon::cuda {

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

void Sum(Call& call, const Tensor& out, const Tensor& in) {
  Descriptors of;
  RunPortable(call, &TenonKernels::reduce, {.op = TENON_REDUCE_SUM, .out = of(out), .in = of(in)});
}

}  // namespace tenon::cuda
