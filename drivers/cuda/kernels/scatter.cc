#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/grid.cuh"
#include "drivers/cuda/kernels/support/indexing.cuh"

namespace tenon::cuda {
namespace {

template <typename T>
struct Accumulate {
  __device__ void operator()(int64_t number) const {
    const Offsets<3> at = layout.Find(number);
    const int64_t index = lookup.At(at[2]);
    if (index >= 0) AtomicAdd(table + at[1] + index * step, values.Get<T>(at[0]));
  }

  Layout<3> layout;
  StridedSpan values;
  T* table;
  int64_t step;
  Lookup lookup;
};

// Narrow dtypes are summed in a wide copy of the table, and so rounded once.
template <typename T>
void AccumulateIn(Call& call, const TenonIndex& args) {
  const Tensor values = args.values, index = args.index;
  const Tensor table = args.table->dtype == kDtypeOf<T> ? Tensor(args.table)
                                                        : call.DenseUpdate(args.table, kDtypeOf<T>);
  const Tensor starts = StartsOf(table, values, args.dim);
  const auto layout = Layout<3>::Of(
      values.shape, {&values.strides, &starts.strides, &index.strides}, Order::kRowMajor);
  call.Checked([&](const Reporter& reporter) {
    ForEach(call, layout.Count(),
            Accumulate<T>{layout, StridedSpan::Of(values), reinterpret_cast<T*>(table.data),
                          table.strides[args.dim], LookupOf(args, reporter)});
  });
}

}  // namespace

bool Scatter(Call& call, const TenonIndex& args) {
  const Tensor table = args.table, values = args.values;
  // Threads that meet at an element come in no fixed order, which only a sum of integers hides.
  if (call.deterministic() && (args.accumulate == 0 || IsFloating(table.dtype))) return false;
  if (args.accumulate != 0) {
    if (IsComplex(table.dtype)) return false;
    TENON_IN_REAL(table.dtype, AccumulateIn, call, args);
    return true;
  }
  call.Checked([&](const Reporter& reporter) {
    MoveBits(call, StartsOf(table, values, args.dim), values, args.index,
             {.to_step = table.strides[args.dim], .lookup = LookupOf(args, reporter)});
  });
  return true;
}

}  // namespace tenon::cuda
