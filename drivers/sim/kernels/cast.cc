#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {

TenonStatus Cast(TenonContext* context, const TenonLaunch* launch, const TenonCast* args) {
  Kernel kernel(context, launch);
  kernel.TakeFloat8();
  const View out = kernel.Out(args->out), in = kernel.In(args->in, out.shape);
  return kernel.Run([=] {
    ForEachChunk(out.count(), [&](int64_t begin, int64_t length) {
      if (in.dtype == out.dtype) return out.WriteBytes(in.ReadBytes(begin, length), begin);
      WithComputeType(in.dtype,
                      [&]<typename T>(T) { out.Write(in.Read<T>(begin, length), begin); });
    });
  });
}

}  // namespace tenon::sim
