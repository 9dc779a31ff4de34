// Max pooling of float32 planes, a row of results at a time. ATen's kernel for this layout is
// scalar and mispredicts a branch at most elements. Its kernel for channels-last is vectorised.
#include <algorithm>
#include <cstdint>
#include <optional>

#include "drivers/host/kernels/kernels.h"
#include "drivers/host/kernels/support/vector_math.h"
#include "drivers/host/kernels/support/workers.h"
#include "drivers/host/runtime/context.h"
#include "drivers/host/runtime/stream.h"

namespace tenon::host {
namespace {

// Places in a plane are held as int32, with room for a vector's lanes past its end.
constexpr int64_t kLargestPlane = 1 << 24;
constexpr int64_t kNarrowestRow = 4;

struct Axis {
  // The place that result `i` reads at `tap` of its window. It may lie in the padding.
  int64_t Place(int64_t i, int64_t tap) const { return i * stride - padding + tap * dilation; }
  // How many results read a place below `limit` at `tap`.
  int64_t Below(int64_t limit, int64_t tap) const {
    return std::clamp<int64_t>((limit - Place(0, tap) + stride - 1) / stride, 0, results);
  }

  int64_t length, results, window, stride, padding, dilation;
};

// Empty for whatever ATen would refuse or resize, and for dilation, which can leave a window
// with nothing but padding.
std::optional<Axis> AxisOf(const TenonArgument* const* arguments, int axis) {
  const auto extent = [&](int argument) {
    const TenonTensor& tensor = *arguments[argument]->tensor;
    return tensor.shape[tensor.rank - 2 + axis];
  };
  const auto setting = [&](int argument) -> int64_t {
    const TenonArgument& list = *arguments[argument];
    const int64_t count = list.integer_count;
    const int64_t value = count == 1 || count == 2 ? list.integers[axis % count] : -1;
    return value <= kLargestPlane ? value : -1;
  };
  const int64_t stride = setting(arguments[2]->integer_count == 0 ? 1 : 2);
  const Axis a = {extent(0), extent(6), setting(1), stride, setting(3), setting(4)};
  const int64_t room = a.length + 2 * a.padding - a.window;
  if (a.window < 1 || stride < 1 || a.padding < 0 || a.padding > a.window / 2 || a.dilation != 1 ||
      a.length < 1 || room < 0) {
    return std::nullopt;
  }
  int64_t results = (room + (arguments[5]->scalar->integer != 0 ? stride - 1 : 0)) / stride + 1;
  if (a.Place(results - 1, 0) >= a.length) --results;
  return results == a.results && results == extent(7) ? std::optional(a) : std::nullopt;
}

bool IsDense(const Tensor& tensor, TenonDtype dtype, const Tensor& like) {
  return tensor.dtype == dtype && tensor.rank() == like.rank() && tensor.count() != 0 &&
         tensor.IsContiguous() &&
         std::equal(tensor.shape.begin(), tensor.shape.end() - 2, like.shape.begin());
}

struct Problem {
  const float* in;
  float* out;
  int64_t* indices;
  Axis down, across;
};

class Worker {
 public:
  Worker(Workspace& space, const Problem& problem)
      : p_(problem), where_(reinterpret_cast<int32_t*>(space.Take(1, p_.across.results).data)) {}

  void Run(int64_t plane) const {
    const Axis &down = p_.down, &across = p_.across;
    const float* in = p_.in + plane * down.length * across.length;
    for (int64_t row = 0; row < down.results; ++row) {
      const int64_t start = (plane * down.results + row) * across.results;
      std::fill_n(where_, across.results, -1);
      const int64_t end = std::min(down.Place(row, down.window), down.length);
      for (int64_t y = std::max<int64_t>(down.Place(row, 0), 0); y < end; ++y) {
        for (int64_t tap = 0; tap < across.window; ++tap) {
          const int64_t first = across.Below(0, tap), past = across.Below(across.length, tap);
          if (first == past) continue;
          Simd().keep_larger(p_.out + start + first, where_ + first, past - first, in,
                             y * across.length + across.Place(first, tap), across.stride);
        }
      }
      std::copy_n(where_, across.results, p_.indices + start);
    }
  }

 private:
  const Problem& p_;
  int32_t* where_;
};

}  // namespace

TenonStatus MaxPool(TenonContext* context, const TenonLaunch* launch,
                    const TenonArgument* const* arguments, int32_t /*count*/) {
  const TenonCore* core = context->core;
  const Tensor in = arguments[0]->tensor, out = arguments[6]->tensor;
  const Tensor indices = arguments[7]->tensor;
  if ((in.rank() != 3 && in.rank() != 4) || !IsDense(in, TENON_FLOAT32, in) ||
      !IsDense(out, TENON_FLOAT32, in) || !IsDense(indices, TENON_INT64, in)) {
    return TENON_DECLINED;
  }
  const std::optional<Axis> down = AxisOf(arguments, 0), across = AxisOf(arguments, 1);
  if (!down || !across || across->results < kNarrowestRow ||
      down->length * across->length > kLargestPlane) {
    return TENON_DECLINED;
  }
  launch->stream->Drain(core);
  const Problem problem = {reinterpret_cast<const float*>(in.data),
                           reinterpret_cast<float*>(out.data),
                           reinterpret_cast<int64_t*>(indices.data), *down, *across};
  RunWorkers<Worker>(core, launch, in.shape[0] * (in.rank() == 4 ? in.shape[1] : 1), problem);
  return TENON_OK;
}

}  // namespace tenon::host
