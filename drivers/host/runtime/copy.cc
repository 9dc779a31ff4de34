#include <cstring>

#include "drivers/host/runtime/context.h"
#include "drivers/host/runtime/parallel.h"
#include "drivers/host/runtime/runtime.h"
#include "drivers/host/runtime/stream.h"

namespace tenon::host {
namespace {

constexpr int64_t kBytesPerTask = 1 << 19;

}  // namespace

void Copy(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
          const TenonBuffer* from, uint64_t bytes) {
  launch->stream->Drain(context->core);
  if (bytes == 0) return;
  ParallelFor(context->core, bytes, kBytesPerTask, [&](int64_t begin, int64_t end) {
    std::memcpy(static_cast<char*>(to->address) + begin, static_cast<char*>(from->address) + begin,
                end - begin);
  });
}

void CopyPitched(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
                 uint64_t to_pitch, const TenonBuffer* from, uint64_t from_pitch,
                 uint64_t row_bytes, uint64_t rows) {
  launch->stream->Drain(context->core);
  if (row_bytes == 0) return;
  ParallelFor(context->core, rows, 1 + kBytesPerTask / row_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      std::memcpy(static_cast<char*>(to->address) + row * to_pitch,
                  static_cast<char*>(from->address) + row * from_pitch, row_bytes);
    }
  });
}

}  // namespace tenon::host
