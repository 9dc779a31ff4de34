#include "drivers/host/kernels/support/winograd_inputs.h"

#include <algorithm>
#include <atomic>

#include "drivers/host/kernels/support/convert.h"
#include "drivers/host/kernels/support/matrices.h"
#include "drivers/host/kernels/support/vector_math.h"
#include "drivers/host/runtime/parallel.h"

namespace tenon::host {
namespace {

constexpr int64_t kRun = 2048;
// A prime, so that the sample meets every tap and every column.
constexpr int64_t kSampleStep = 31;
constexpr float kLargestSquare = 0x1p80F;
// Of a run's mean square. A value is this far below it if a neighbour is 10,000 times as large.
constexpr float kDwarfed = 0x1p-16F;
constexpr int64_t kFewestDwarfed = 8;

}  // namespace

Values Survey(const TenonCore* core, const drivers::Tensor& images) {
  const drivers::Tensor first = images.Selected(0, 0);
  const int64_t extent = first.Extent(), runs = CeilingOf(extent, kRun);
  if (extent > first.count()) return {};
  std::atomic<bool> moderate = true, has_outlier = false;
  std::atomic<int64_t> all_sampled = 0, all_zeros = 0;
  ParallelFor(core, images.shape[0] * runs, 32, [&](int64_t begin, int64_t end) {
    float widened[kRun];
    int64_t sampled = 0, zeros = 0;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t start = i % runs * kRun, count = std::min(kRun, extent - start);
      const char* run =
          images.data + (i / runs * images.strides[0] + start) * drivers::ElementSize(images.dtype);
      const auto* x = reinterpret_cast<const float*>(run);
      if (images.dtype != TENON_FLOAT32) {
        Convert(widened, TENON_FLOAT32, run, images.dtype, count);
        x = widened;
      }
      const float squares = Simd().dot(x, x, count);
      if (!(squares < kLargestSquare)) moderate = false;
      const float least = kDwarfed * squares / static_cast<float>(count);
      int64_t seen = 0, absent = 0, small = 0;
      for (int64_t at = 0; at < count; at += kSampleStep, ++seen) {
        absent += static_cast<int64_t>(x[at] == 0);
        small += static_cast<int64_t>(x[at] * x[at] < least);
      }
      const int64_t dwarfed = small - absent;
      if (dwarfed >= kFewestDwarfed && 2 * dwarfed > seen - absent) has_outlier = true;
      sampled += seen;
      zeros += absent;
    }
    all_sampled += sampled;
    all_zeros += zeros;
  });
  // One masked tap of the nine is enough.
  return {moderate, 16 * all_zeros > all_sampled, has_outlier};
}

}  // namespace tenon::host
