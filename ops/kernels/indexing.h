// What gather and scatter share. An index out of range may be reported late, as on CUDA.
#ifndef TENON_OPS_KERNELS_INDEXING_H_
#define TENON_OPS_KERNELS_INDEXING_H_

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "ops/kernels/common.h"

namespace tenon {

using IndexList = c10::List<std::optional<Tensor>>;

enum class Negatives { kRefused, kWrap };

inline bool IsIndex(const Tensor& index) {
  return index.dtype() == at::kLong || index.dtype() == at::kInt;
}

// A list of indices along `dim`, repeated over the other dimensions of `values`.
inline Tensor Spread(const Tensor& index, int64_t dim, const Tensor& values) {
  at::DimVector shape(values.dim(), 1);
  shape[dim] = index.numel();
  return index.reshape(shape).expand(values.sizes());
}

inline bool Gather(const Tensor& table, int64_t dim, const Tensor& index, const Tensor& values,
                   Negatives negatives = Negatives::kRefused) {
  if (table.numel() == 0 || values.numel() == 0 || !IsIndex(index) ||
      !Writable(values, {table, index})) {
    return false;
  }
  KernelCall call(values.device());
  const TenonTensor* written = call.Out(values);
  return call.Run(&TenonKernels::gather, {.table = call.In(table),
                                          .index = call.In(index),
                                          .values = written,
                                          .dim = int32_t(dim),
                                          .wrap = negatives == Negatives::kWrap});
}

// self[indices], as one list of indices along one dimension of `table`.
struct Selection {
  // Nothing for masks, whose result has a size that only the device knows.
  static std::optional<Selection> Of(const Tensor& self, const IndexList& list) {
    Integers dims;
    std::vector<Tensor> indices;
    at::DimVector common;
    if (std::ssize(list) > self.dim() || self.numel() == 0) return {};
    for (size_t d = 0; d < list.size(); ++d) {
      const Tensor index = list.get(d).value_or(Tensor());
      if (!index.defined()) continue;
      if (!IsIndex(index) || index.numel() == 0 || !Apart(self, index) ||
          !at::are_expandable(common, index.sizes())) {
        return {};
      }
      common = at::infer_size_dimvector(common, index.sizes());
      dims.push_back(d);
      // A pinned one would be read later, when its owner may have changed it.
      indices.push_back(index.to(self.device(), /*non_blocking=*/!index.is_pinned()));
    }
    if (dims.empty()) return {};
    // Indexed dimensions stay in place if they are adjacent, and otherwise come first.
    const int64_t count = std::ssize(dims), first = dims.back() - dims[0] < count ? dims[0] : 0;
    Integers places(count);
    std::iota(places.begin(), places.end(), first);
    const Tensor moved = self.movedim(dims, places);
    Selection selection{
        .moved = moved, .table = moved.flatten(first, first + count - 1), .dim = first};
    selection.index = count == 1 ? indices[0] : Combined(self, dims, indices);
    if (!selection.index.defined()) return {};
    selection.flat_shape = selection.shape = selection.table.sizes().vec();
    selection.flat_shape[first] = selection.index.numel();
    selection.shape.insert(selection.shape.erase(selection.shape.begin() + first), common.begin(),
                           common.end());
    return selection;
  }

  // Looking each index up in a ramp wraps it, scales it, and checks it against its dimension. A
  // long ramp would cost more than the tensor, so there the lookup is in one number, and only
  // checks.
  static Tensor Scaled(const Tensor& index, int64_t size, int64_t step) {
    constexpr int64_t kLongestRamp = 1 << 20;
    const bool only_checks = size > std::max(kLongestRamp, index.numel());
    const Tensor ramp = Ramp(index, only_checks ? 1 : size, 0, step);
    const Tensor term = NewTensor(index, index.sizes(), at::kLong);
    if (!ramp.defined() ||
        !Gather(ramp.expand(size), 0, index.reshape(-1), term.view(-1), Negatives::kWrap)) {
      return {};
    }
    return only_checks ? term.add_(index.lt(0), size).add_(index).mul_(step) : term;
  }

  static Tensor Combined(const Tensor& self, const Integers& dims,
                         const std::vector<Tensor>& indices) {
    Tensor sum;
    for (int64_t i = std::ssize(dims) - 1, step = 1; i >= 0; step *= self.size(dims[i--])) {
      const Tensor term = Scaled(indices[i], self.size(dims[i]), step);
      if (!term.defined()) return {};
      sum = sum.defined() ? sum.add(term) : term;
    }
    return sum;
  }

  Tensor moved;  // A view of self, of which `table` is a copy if its dimensions do not merge.
  Tensor table, index;
  int64_t dim;
  Integers shape, flat_shape;  // Of the selected values: as ATen has them, and as the kernel does.
};

}  // namespace tenon

#endif  // TENON_OPS_KERNELS_INDEXING_H_
