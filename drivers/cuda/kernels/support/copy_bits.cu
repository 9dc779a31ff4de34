// The kernel that moves elements unchanged, for copies, gathers and scatters.
#include <bit>

#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/grid.cuh"
#include "drivers/cuda/kernels/support/indexing.cuh"

namespace tenon::cuda {
namespace {

struct alignas(16) Word128 {
  uint64_t halves[2];
};

template <typename Word>
struct Move {
  __device__ void operator()(int64_t number) const {
    int64_t room;
    const Offsets<3> at = plan.layout.Find(number, sizeof(Word), room);
    const int64_t index = plan.lookup.index ? plan.lookup.At(at[2]) : 0;
    if (index < 0) return;
    *reinterpret_cast<Word*>(plan.to + at[0] + index * plan.to_step) =
        *reinterpret_cast<const Word*>(plan.from + at[1] + index * plan.from_step);
  }

  CopyPlan plan;
};

}  // namespace

// An element's bytes become one more dimension, which merges with the next where both tensors are
// dense. Threads then move the widest words that every address allows.
void MoveBits(Call& call, const Tensor& to, const Tensor& from, const Tensor& index,
              CopyPlan plan) {
  const int64_t size = ElementSize(to.dtype);
  const auto in_bytes = [size](Dims strides) {
    for (int64_t& stride : strides) stride *= size;
    strides.push_back(1);
    return strides;
  };
  const Dims to_strides = in_bytes(to.strides), from_strides = in_bytes(from.strides);
  Dims shape = to.shape, index_strides = index.strides;
  shape.push_back(size);
  index_strides.resize(shape.size());
  // A scatter's table has a zero stride, and so no order of its own to follow.
  plan.layout = Layout<3>::Of(shape, {&to_strides, &from_strides, &index_strides},
                              plan.to_step != 0 ? Order::kRowMajor : Order::kByMemory);
  plan.to = to.data;
  plan.from = from.data;
  plan.to_step *= size;
  plan.from_step *= size;

  const Layout<3>& layout = plan.layout;
  const int64_t* inner = layout.strides[0];
  uint64_t multiples = reinterpret_cast<uintptr_t>(to.data) |
                       reinterpret_cast<uintptr_t>(from.data) | plan.to_step | plan.from_step |
                       (inner[0] == 1 && inner[1] == 1 && inner[2] == 0 ? layout.sizes[0] : 1);
  for (int dim = 1; dim < layout.rank; ++dim) {
    multiples |= layout.strides[dim][0] | layout.strides[dim][1];
  }
  // clang-format off
  switch (1 << std::countr_zero(multiples | 16)) {
    case 1: return ForEach(call, layout.Count(1), Move<uint8_t>{plan});
    case 2: return ForEach(call, layout.Count(2), Move<uint16_t>{plan});
    case 4: return ForEach(call, layout.Count(4), Move<uint32_t>{plan});
    case 8: return ForEach(call, layout.Count(8), Move<uint64_t>{plan});
    default: return ForEach(call, layout.Count(16), Move<Word128>{plan});
  }
  // clang-format on
}

void CopyBits(Call& call, const Tensor& out, const Tensor& in) { MoveBits(call, out, in, {}, {}); }

}  // namespace tenon::cuda
