// What the kernels that follow an index tensor share. They can fail on its values.
#ifndef TENON_DRIVERS_SIM_KERNELS_SUPPORT_INDEXING_H_
#define TENON_DRIVERS_SIM_KERNELS_SUPPORT_INDEXING_H_

#include <cstddef>
#include <vector>

#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {

inline int64_t CheckedIndex(int64_t index, int64_t size, bool wrap) {
  if (index < (wrap ? -size : 0) || index >= size) {
    throw Error(TENON_BAD_INDEX, "index ", index, " is out of bounds for a dimension of size ",
                size);
  }
  return index < 0 ? index + size : index;
}

// The elements of the table that a gather reads, or a scatter writes.
struct IndexedElements {
  IndexedElements(Kernel& kernel, const TenonIndex& args, const View& table, const View& values)
      : index(kernel.In(args.index, values.shape)), starts(table), wrap(args.wrap != 0) {
    Require(
        table.dtype == values.dtype && (index.dtype == TENON_INT32 || index.dtype == TENON_INT64),
        "An indexing kernel's dtypes do not fit.");
    const int rank = std::ssize(table.shape);
    Require(rank == std::ssize(values.shape) && 0 <= args.dim && args.dim < rank,
            "An indexing kernel's ranks do not fit.");
    for (int dim = 0; dim < rank; ++dim) {
      Require(dim == args.dim || values.shape[dim] <= table.shape[dim],
              "The values overrun the table.");
    }
    size = table.shape[args.dim];
    step = table.strides[args.dim] * ElementSize(table.dtype);
    starts.shape = values.shape;
    starts.strides[args.dim] = 0;
  }

  // The table's elements that pair with `length` values from `begin`.
  std::vector<std::byte*> Places(int64_t begin, int64_t length) const {
    const std::vector<int64_t> indices = index.Read<int64_t>(begin, length);
    std::vector<std::byte*> places;
    starts.Walk(begin, length, [&](std::byte* first, int64_t stride, int64_t run) {
      for (int64_t i = 0; i < run; ++i) {
        places.push_back(first + i * stride +
                         CheckedIndex(indices[places.size()], size, wrap) * step);
      }
    });
    return places;
  }

  View index, starts;
  bool wrap;
  int64_t size, step;
};

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_KERNELS_SUPPORT_INDEXING_H_
