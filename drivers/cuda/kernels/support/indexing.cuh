// What the kernels that follow an index tensor share. An index may be out of range.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_INDEXING_CUH_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_INDEXING_CUH_

#include "drivers/cuda/kernels/support/call.h"
#include "drivers/cuda/kernels/support/layout.cuh"

namespace tenon::cuda {

struct Lookup {
  // The index at `offset`, or -1 for a bad one, which it reports.
  __device__ int64_t At(int64_t offset) const {
    const int64_t found = index.Get<int64_t>(offset);
    if (found >= (wrap ? -size : 0) && found < size) return found < 0 ? found + size : found;
    reporter.Post(Fault::kIndex, found, size);
    return -1;
  }

  StridedSpan index;
  int64_t size;
  bool wrap;
  Reporter reporter;
};

// The table at the places of the values, before the index moves them along `dim`.
inline Tensor StartsOf(const Tensor& table, const Tensor& values, int dim) {
  Tensor starts = table.As(values.shape, table.strides);
  starts.strides[dim] = 0;
  return starts;
}

inline Lookup LookupOf(const TenonIndex& args, const Reporter& reporter) {
  return {StridedSpan::Of(args.index), args.table->shape[args.dim], args.wrap != 0, reporter};
}

// Offsets and steps are in bytes here, and the index's in elements.
struct CopyPlan {
  Layout<3> layout;  // Of to, from and the index.
  char* to;
  const char* from;
  int64_t to_step, from_step;  // For each unit of the index.
  Lookup lookup;
};

// to = from, bit for bit, with either end moved by the index, if there is one. The caller sets only
// the lookup and one step, in elements.
void MoveBits(Call& call, const Tensor& to, const Tensor& from, const Tensor& index, CopyPlan plan);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_INDEXING_CUH_
