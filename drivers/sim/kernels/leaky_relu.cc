// A named kernel for an ATen operator. The core has given `out` its shape and dtype.
#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {

TenonStatus LeakyRelu(TenonContext* context, const TenonLaunch* launch,
                      const TenonArgument* const* arguments, int32_t /*count*/) {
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

}  // namespace tenon::sim
