// Negative log likelihood.
#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/grid.cuh"
#include "drivers/cuda/kernels/support/indexing.cuh"

namespace tenon::cuda {
namespace {

// Both passes of the loss: each takes one element of a row, scaled by its class's weight.
struct NllRow {
  __device__ void operator()(int64_t row) const {
    const int64_t chosen = target.index.Get<int64_t>(row) == ignored ? -1 : target.At(row);
    const double scale = chosen < 0 ? 0 : weight ? weight.Get<double>(chosen) : 1;
    const StridedSpan classes = matrix.From(row * row_stride);
    if (row_weight) {
      per_row.Put(row, chosen < 0 ? 0 : -scale * classes.Get<double>(chosen));
      row_weight.Put(row, scale);
    } else if (chosen >= 0) {
      classes.Put(chosen, -scale * per_row.Get<double>(row));
    }
  }

  StridedSpan matrix, per_row, row_weight, weight;
  int64_t row_stride, ignored;
  Lookup target;
};

void RunNll(Call& call, const TenonLoss& args, const Tensor& matrix, const Tensor& per_row,
            const Tensor& row_weight) {
  call.Checked([&](const Reporter& reporter) {
    ForEach(call, matrix.shape[0],
            NllRow{StridedSpan::Of(matrix, matrix.strides[1]), StridedSpan::Along(per_row),
                   StridedSpan::Along(row_weight), StridedSpan::Along(args.weight),
                   matrix.strides[0], args.ignore_index,
                   Lookup{StridedSpan::Along(args.target), matrix.shape[1], false, reporter}});
  });
}

}  // namespace

bool Loss(Call& call, const TenonLoss& args) {
  RunNll(call, args, args.in, args.out, args.row_weight);
  return true;
}

bool LossBackward(Call& call, const TenonLoss& args) {
  FillWith(call, args.grad_in, 0);
  RunNll(call, args, args.grad_in, args.grad_out, {});
  return true;
}

}  // namespace tenon::cuda
