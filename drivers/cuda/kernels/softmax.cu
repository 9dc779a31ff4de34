// A team takes a row, and reads it again from the cache for each pass.
#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/layout.cuh"
#include "drivers/cuda/kernels/support/team.cuh"

namespace tenon::cuda {
namespace {

template <typename T>
struct SoftmaxRow {
  __device__ void operator()(const Team& team, int64_t row) const {
    const std::array<StridedSpan, 2> spans = rows[row];
    const StridedSpan out = spans[0], in = spans[1];
    const int64_t end = rows.length;
    T largest = -INFINITY, sum = 0;
    TENON_OWN_PACKS(first, team, T, end) {
      const Pack<T> x = in.Read<T>(first, end);
      TENON_LANES(i, T) largest = first + i < end ? Larger(largest, x[i]) : largest;
    }
    largest = team.Reduce(largest, TakesLarger());
    TENON_OWN_PACKS(first, team, T, end) {
      const Pack<T> x = in.Read<T>(first, end);
      TENON_LANES(i, T) sum += first + i < end ? std::exp(x[i] - largest) : 0;
    }
    sum = team.Reduce(sum, Adds());
    const T by = logarithm ? std::log(sum) : 1 / sum;
    TENON_OWN_PACKS(first, team, T, end) {
      Pack<T> x = in.Read<T>(first, end);
      TENON_LANES(i, T) x[i] = logarithm ? x[i] - largest - by : std::exp(x[i] - largest) * by;
      out.Write(first, end, x);
    }
  }

  Rows<2> rows;
  bool logarithm;
};

template <typename T>
struct SoftmaxRowBackward {
  __device__ void operator()(const Team& team, int64_t row) const {
    const std::array<StridedSpan, 3> spans = rows[row];
    const StridedSpan grad_in = spans[0], out = spans[1], grad_out = spans[2];
    const int64_t end = rows.length;
    T sum = 0;
    TENON_OWN_PACKS(first, team, T, end) {
      const Pack<T> grad = grad_out.Read<T>(first, end);
      const Pack<T> y = logarithm ? Pack<T>::Of(1) : out.Read<T>(first, end);
      TENON_LANES(i, T) sum += first + i < end ? grad[i] * y[i] : 0;
    }
    sum = team.Reduce(sum, Adds());
    TENON_OWN_PACKS(first, team, T, end) {
      Pack<T> grad = grad_out.Read<T>(first, end);
      const Pack<T> y = out.Read<T>(first, end);
      TENON_LANES(i, T) {
        grad[i] = logarithm ? grad[i] - std::exp(y[i]) * sum : (grad[i] - sum) * y[i];
      }
      grad_in.Write(first, end, grad);
    }
  }

  Rows<3> rows;
  bool logarithm;
};

template <typename T>
void SoftmaxIn(Call& call, const TenonSoftmax& args) {
  ForEachRow<T>(call,
                SoftmaxRow<T>{Rows<2>::Of({args.out, args.in}, args.dim), args.logarithm != 0});
}

template <typename T>
void SoftmaxBackwardIn(Call& call, const TenonSoftmax& args) {
  ForEachRow<T>(
      call, SoftmaxRowBackward<T>{Rows<3>::Of({args.grad_in, args.out, args.grad_out}, args.dim),
                                  args.logarithm != 0});
}

}  // namespace

bool Softmax(Call& call, const TenonSoftmax& args) {
  TENON_IN_FLOATING(WidestOf({args.out, args.in}), SoftmaxIn, call, args);
  return true;
}

bool SoftmaxBackward(Call& call, const TenonSoftmax& args) {
  TENON_IN_FLOATING(WidestOf({args.out, args.grad_out, args.grad_in}), SoftmaxBackwardIn, call,
                    args);
  return true;
}

}  // namespace tenon::cuda
