#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/indexing.cuh"

namespace tenon::cuda {

bool Gather(Call& call, const TenonIndex& args) {
  const Tensor table = args.table, values = args.values;
  call.Checked([&](const Reporter& reporter) {
    MoveBits(call, values, StartsOf(table, values, args.dim), args.index,
             {.from_step = table.strides[args.dim], .lookup = LookupOf(args, reporter)});
  });
  return true;
}

}  // namespace tenon::cuda
