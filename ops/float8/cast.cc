#include "ops/float8/cast.h"

#include <c10/util/Float8_e4m3fn.h>

#include "device/driver/abi_growth.h"
#include "device/driver/loader.h"
#include "portable/general/map.h"

namespace tenon {
namespace {

// The ABI's cast saturates, as torch 2.13's does. In 2.11, what would round past 448 is NaN.
bool TorchSaturates() { return !c10::Float8_e4m3fn(1000.0F).isnan(); }

bool CastWithOverflow(KernelCall& call, const TenonTensor* out, const TenonTensor* in) {
  const auto plan = [&](portable::Call& planned) {
    portable::Compute(planned, TENON_FLOAT32, out,
                      "fabs(x) > 464 ? float_of_bits(bits_of_float(x) | 0x7fc00000u) : x",
                      {portable::In("x", in)});
  };
  return PortableKernels() != nullptr &&
         call.Launch([&](const TenonLaunch& launch) { return portable::Call::Run(launch, plan); });
}

}  // namespace

const TenonTensor* DescribeFloat8(KernelCall& call, const at::Tensor& tensor) {
  const bool e4m3 = tensor.dtype() == at::kFloat8_e4m3fn;
  const TenonDtype code = e4m3 ? TENON_FLOAT8_E4M3 : TENON_FLOAT8_E5M2;
  if ((!e4m3 && tensor.dtype() != at::kFloat8_e5m2) || tensor.is_neg() ||
      !MinorHasDtype(UseDriver().abi_minor, code)) {
    return call.In(tensor);
  }
  TenonTensor* described = call.Keep(*call.In(tensor.view(at::kByte)));
  described->dtype = code;
  return described;
}

bool CastFloat8(const at::Tensor& to, const at::Tensor& from) {
  if (to.is_neg() || from.is_neg()) return false;
  KernelCall call(to.device());
  const at::Tensor written = to.itemsize() == 1 ? to.view(at::kByte) : to;
  const TenonTensor* bytes = call.Out(written);
  if (to.dtype() == from.dtype()) {
    return call.Run(&TenonKernels::cast, {.out = bytes, .in = call.In(from.view(at::kByte))});
  }
  const TenonTensor *out = DescribeFloat8(call, to), *in = DescribeFloat8(call, from);
  if (to.dtype() == at::kFloat8_e4m3fn && !TorchSaturates()) return CastWithOverflow(call, out, in);
  return call.Run(&TenonKernels::cast, {.out = out, .in = in});
}

}  // namespace tenon
