// A named kernel for an operator of the driver's own. The core does not know what it computes, so
// the kernel checks its arguments itself, as `In` does with their shapes.
#include <cmath>

#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {

TenonStatus Swiglu(TenonContext* context, const TenonLaunch* launch,
                   const TenonArgument* const* arguments, int32_t /*count*/) {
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

}  // namespace tenon::sim
