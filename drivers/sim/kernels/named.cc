// Named kernels, one of each kind. Their arguments come in the order of the schema.
#include <cmath>

#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {
namespace {

using Arguments = const TenonArgument* const*;

// For an ATen operator, the core has given `out` its shape and dtype.
TenonStatus LeakyRelu(TenonContext* context, const TenonLaunch* launch, Arguments arguments,
                      int32_t /*count*/) {
  if (!IsFloating(arguments[0]->tensor->dtype)) return TENON_DECLINED;
  Kernel kernel(context, launch);
  const View out = kernel.Out(arguments[2]->tensor),
             in = kernel.In(arguments[0]->tensor, out.shape);
  const double slope = arguments[1]->scalar->real;
  return kernel.Run([=] {
    ForEachChunk(out.count(), [&](int64_t begin, int64_t length) {
      std::vector<double> values = in.Read<double>(begin, length);
      for (double& x : values) x = x > 0 ? x : slope * x;
      out.Write(values, begin);
    });
  });
}

// An operator of the driver's own checks its arguments itself, as `In` does with their shapes.
TenonStatus Swiglu(TenonContext* context, const TenonLaunch* launch, Arguments arguments,
                   int32_t /*count*/) {
  Kernel kernel(context, launch);
  const View out = kernel.Out(arguments[2]->tensor);
  const View gate = kernel.In(arguments[0]->tensor, out.shape);
  const View up = kernel.In(arguments[1]->tensor, out.shape);
  Require(IsFloating(out.dtype) && IsFloating(gate.dtype) && IsFloating(up.dtype),
          "swiglu takes floating-point tensors.");
  return kernel.Run([=] {
    ForEachChunk(out.count(), [&](int64_t begin, int64_t length) {
      const std::vector<double> gates = gate.Read<double>(begin, length);
      std::vector<double> values = up.Read<double>(begin, length);
      for (int64_t i = 0; i < length; ++i) values[i] *= gates[i] / (1 + std::exp(-gates[i]));
      out.Write(values, begin);
    });
  });
}

constexpr TenonNamedKernel kLeakyRelu = {
    sizeof(TenonNamedKernel),
    "aten::leaky_relu.out(Tensor self, Scalar negative_slope, *, Tensor(a!) out) -> Tensor(a!)",
    Guard<LeakyRelu>};
constexpr TenonNamedKernel kSwiglu = {sizeof(TenonNamedKernel),
                                      "swiglu(Tensor gate, Tensor up, Tensor(a!) out) -> ()",
                                      Guard<Swiglu>};

}  // namespace

const TenonNamedKernel* const kNamedKernels[] = {&kLeakyRelu, &kSwiglu, nullptr};

}  // namespace tenon::sim
