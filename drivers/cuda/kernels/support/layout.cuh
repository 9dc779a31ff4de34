// How kernels find the elements of K tensors of one shape. All of it is 64-bit.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_LAYOUT_CUH_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_LAYOUT_CUH_

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>
#include <vector>

#include "drivers/cuda/kernels/support/elements.cuh"

namespace tenon::cuda {

enum class Order {
  kRowMajor,
  kByMemory,  // The first tensor's, so that neighbouring threads touch neighbouring elements.
};

template <int K>
struct Offsets {
  TENON_INLINE int64_t operator[](int k) const { return of[k]; }

  int64_t of[K];
};

// Dimensions from the innermost, at least one, and merged wherever all the tensors allow.
template <int K>
struct Layout {
  // Empty strides, as an absent tensor has, count as zeros.
  static Layout Of(const Dims& shape, const std::array<const Dims*, K>& all_strides, Order order) {
    const auto stride = [&](int k, int dim) {
      return all_strides[k]->empty() ? 0 : (*all_strides[k])[dim];
    };
    std::vector<int> dims;
    for (int dim = std::ssize(shape) - 1; dim >= 0; --dim) {
      if (shape[dim] != 1) dims.push_back(dim);
    }
    if (order == Order::kByMemory) {
      std::stable_sort(dims.begin(), dims.end(),
                       [&](int a, int b) { return stride(0, a) < stride(0, b); });
    }
    Layout layout{};
    for (const int dim : dims) {
      const int inner = layout.rank - 1;
      bool merges = inner >= 0;
      for (int k = 0; k < K && merges; ++k) {
        merges = stride(k, dim) == layout.strides[inner][k] * layout.sizes[inner];
      }
      if (merges) {
        layout.sizes[inner] *= shape[dim];
        continue;
      }
      for (int k = 0; k < K; ++k) layout.strides[layout.rank][k] = stride(k, dim);
      layout.sizes[layout.rank++] = shape[dim];
    }
    if (layout.rank == 0) layout.sizes[layout.rank++] = 1;
    return layout;
  }

  // Of elements, or of packs, none of which crosses the end of the innermost dimension.
  TENON_INLINE int64_t Count(int lanes = 1) const {
    int64_t count = DivideUp(sizes[0], lanes);
    for (int dim = 1; dim < rank; ++dim) count *= sizes[dim];
    return count;
  }

  // Where the element or pack of this number starts. `room` is what is left of its dimension.
  TENON_INLINE Offsets<K> Find(int64_t number, int lanes, int64_t& room) const {
    const int64_t across = DivideUp(sizes[0], lanes);
    int64_t rest = rank == 1 ? 0 : number / across;
    const int64_t first = (number - rest * across) * lanes;
    room = sizes[0] - first;
    Offsets<K> offsets;
    TENON_UNROLL for (int k = 0; k < K; ++k) offsets.of[k] = first * strides[0][k];
    for (int dim = 1; dim < rank; ++dim) {
      const int64_t outer = dim + 1 == rank ? 0 : rest / sizes[dim];
      const int64_t place = rest - outer * sizes[dim];
      TENON_UNROLL for (int k = 0; k < K; ++k) offsets.of[k] += place * strides[dim][k];
      rest = outer;
    }
    return offsets;
  }
  TENON_INLINE Offsets<K> Find(int64_t number) const {
    int64_t room;
    return Find(number, 1, room);
  }

  int rank;
  // One more, for an element's bytes.
  int64_t sizes[TENON_MAX_RANK + 1];
  int64_t strides[TENON_MAX_RANK + 1][K];
};

// The rows of K tensors along one dimension.
template <int K>
struct Rows {
  static Rows Of(const std::array<Tensor, K>& tensors, int dim, Order order = Order::kByMemory) {
    Dims outer = tensors[0].shape;
    Rows rows{.length = std::exchange(outer[dim], 1)};
    std::array<const Dims*, K> strides;
    for (int k = 0; k < K; ++k) {
      strides[k] = &tensors[k].strides;
      rows.spans[k] = StridedSpan::Of(tensors[k], tensors[k] ? tensors[k].strides[dim] : 0);
    }
    rows.starts = Layout<K>::Of(outer, strides, order);
    return rows;
  }

  TENON_INLINE std::array<StridedSpan, K> operator[](int64_t row) const {
    const Offsets<K> offsets = starts.Find(row);
    std::array<StridedSpan, K> found;
    TENON_UNROLL for (int k = 0; k < K; ++k) found[k] = spans[k].From(offsets[k]);
    return found;
  }

  int64_t length;
  Layout<K> starts;
  StridedSpan spans[K];
};

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_LAYOUT_CUH_
