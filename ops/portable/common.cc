#include "ops/portable/common.h"

#include <algorithm>

#include "device/driver/current_device.h"
#include "device/driver/dtypes.h"
#include "device/memory/segments.h"
#include "ops/tensors.h"

namespace tenon::portable {

bool Run(at::TensorList written, const Plan& plan) {
  // The router has made the call's device current.
  KernelCall call(c10::Device(kTenon, CurrentDevice()));
  for (const Tensor& tensor : written) {
    if (tensor.defined() && (!OnTenon(tensor) || !Writable(tensor))) return false;
    call.Out(tensor);
  }
  return PortableKernels() != nullptr &&
         call.Launch([&](const TenonLaunch& launch) { return Call::Run(launch, plan); });
}

View ViewOf(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  DeclineUnless(tensor.device() == c10::Device(kTenon, CurrentDevice()) && !tensor.is_nested() &&
                tensor.layout() == at::kStrided && !tensor.is_conj() && !tensor.is_neg() &&
                !tensor._is_zerotensor());
  return {Locate(tensor.device(), PlaceOf(tensor).address, SpanOf(tensor).bytes()),
          DtypeOf(tensor.scalar_type()), DimsOf(tensor.sizes()), DimsOf(tensor.strides())};
}

TenonDtype DtypeOf(ScalarType dtype) {
  const std::optional<TenonDtype> code = ToDriverDtype(dtype);
  DeclineUnless(code.has_value());
  return *code;
}

Dims DimsOf(at::IntArrayRef numbers) { return {numbers.begin(), numbers.end()}; }

Operand Number(std::string_view name, const Scalar& value) {
  DeclineUnless(!value.isComplex() && value.type() != at::kUInt64);
  Operand number = Number(name, value.toDouble());
  if (value.isIntegral(/*includeBool=*/true)) number.integers[0] = value.toLong();
  return number;
}

Operand In(std::string_view name, const Tensor& tensor) {
  return tensor.is_cpu() ? Number(name, tensor.item()) : In(name, ViewOf(tensor));
}

std::optional<Triple> Spatial(const Integers& given, int64_t count, int64_t least, int64_t filler) {
  const auto strange = [&](int64_t number) { return number < least || number > INT32_MAX; };
  if ((given.size() != 1 && std::ssize(given) != count) || std::ranges::any_of(given, strange)) {
    return {};
  }
  Triple three{filler, filler, filler};
  for (int64_t d = 0; d < count; ++d) three[3 - count + d] = given[given.size() == 1 ? 0 : d];
  return three;
}

View WithThree(View view, int64_t count) {
  for (; count < 3; ++count) view = Unsqueezed(view, view.rank() - count);
  return view;
}

}  // namespace tenon::portable
