#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {

TenonStatus Scan(TenonContext* context, const TenonLaunch* launch, const TenonScan* args) {
  Kernel kernel(context, launch);
  const View whole = kernel.Out(args->out);
  const View out = whole.WithLast(args->dim),
             in = kernel.In(args->in, whole.shape).WithLast(args->dim);
  return kernel.Run([=] {
    WithSumType(in.dtype, [&]<typename T>(T) {
      ForEachRow(out, [&](int64_t begin, int64_t length) {
        T sum = 0;
        ForEachChunk(length, [&](int64_t at, int64_t count) {
          std::vector<T> values = in.Read<T>(begin + at, count);
          for (T& value : values) value = sum = Add(sum, value);
          out.Write(values, begin + at);
        });
      });
    });
  });
}

}  // namespace tenon::sim
