#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {

TenonStatus Fill(TenonContext* context, const TenonLaunch* launch, const TenonFill* args) {
  Kernel kernel(context, launch);
  const View out = kernel.Out(args->out);
  const View start = kernel.Constant(args->start, out.shape),
             step = kernel.Constant(args->step, {});
  return kernel.Run([=] {
    WithComputeType(std::max(start.dtype, step.dtype), [&]<typename T>(T) {
      ForEachChunk(out.count(), [&](int64_t begin, int64_t length) {
        std::vector<T> values = start.Read<T>(begin, length);
        for (const T stride : step.Read<T>()) {
          for (int64_t i = 0; i < length; ++i) {
            values[i] = Add(values[i], Multiply(static_cast<T>(begin + i), stride));
          }
        }
        out.Write(values, begin);
      });
    });
  });
}

}  // namespace tenon::sim
