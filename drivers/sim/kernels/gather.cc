#include <cstring>

#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/indexing.h"

namespace tenon::sim {

TenonStatus Gather(TenonContext* context, const TenonLaunch* launch, const TenonIndex* args) {
  Kernel kernel(context, launch);
  const View values = kernel.Out(args->values);
  const IndexedElements indexed(kernel, *args, kernel.In(args->table), values);
  return kernel.Run([=] {
    const int64_t size = ElementSize(values.dtype);
    ForEachChunk(values.count(), [&](int64_t begin, int64_t length) {
      const std::vector<std::byte*> places = indexed.Places(begin, length);
      std::vector<std::byte> bytes(length * size);
      for (int64_t i = 0; i < length; ++i) std::memcpy(&bytes[i * size], places[i], size);
      values.WriteBytes(bytes, begin);
    });
  });
}

}  // namespace tenon::sim
