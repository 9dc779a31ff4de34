// Layer norm and RMS norm. A team takes a row, and reads it again from the cache for each pass.
#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/layout.cuh"
#include "drivers/cuda/kernels/support/team.cuh"

namespace tenon::cuda {
namespace {

template <typename T>
TENON_INLINE Pack<T> ReadOr(const StridedSpan& span, int64_t first, int64_t end, T otherwise) {
  return span ? span.Read<T>(first, end) : Pack<T>::Of(otherwise);
}

template <typename T>
struct NormRow {
  __device__ void operator()(const Team& team, int64_t row) const {
    const std::array<StridedSpan, 2> spans = rows[row];
    const StridedSpan out = spans[0], in = spans[1];
    const int64_t end = rows.length;
    T centre = 0, squares = 0;
    if (mean) {
      TENON_OWN_PACKS(first, team, T, end) {
        const Pack<T> x = in.Read<T>(first, end);
        TENON_LANES(i, T) centre += first + i < end ? x[i] : 0;
      }
      centre = team.Reduce(centre, Adds()) / end;
    }
    TENON_OWN_PACKS(first, team, T, end) {
      const Pack<T> x = in.Read<T>(first, end);
      TENON_LANES(i, T) squares += first + i < end ? (x[i] - centre) * (x[i] - centre) : 0;
    }
    const T scale = 1 / std::sqrt(team.Reduce(squares, Adds()) / end + epsilon);
    TENON_OWN_PACKS(first, team, T, end) {
      Pack<T> x = in.Read<T>(first, end);
      const Pack<T> w = ReadOr<T>(weight, first, end, 1), b = ReadOr<T>(bias, first, end, 0);
      TENON_LANES(i, T) x[i] = (x[i] - centre) * scale * w[i] + b[i];
      out.Write(first, end, x);
    }
    if (team.rank != 0) return;
    if (mean) mean.Put(row, centre);
    if (rstd) rstd.Put(row, scale);
  }

  Rows<2> rows;
  StridedSpan weight, bias, mean, rstd;
  T epsilon;
};

template <typename T>
struct NormRowBackward {
  __device__ void operator()(const Team& team, int64_t row) const {
    const std::array<StridedSpan, 3> spans = rows[row];
    const StridedSpan in = spans[0], grad_out = spans[1], grad_in = spans[2];
    const int64_t end = rows.length;
    const T centre = mean ? mean.Get<T>(row) : 0, scale = rstd.Get<T>(row);
    T along_mean = 0, along_unit = 0;
    TENON_OWN_PACKS(first, team, T, end) {
      const Pack<T> x = in.Read<T>(first, end), grad = grad_out.Read<T>(first, end);
      const Pack<T> w = ReadOr<T>(weight, first, end, 1);
      TENON_LANES(i, T) {
        if (first + i >= end) continue;
        along_mean += grad[i] * w[i];
        along_unit += grad[i] * w[i] * ((x[i] - centre) * scale);
      }
    }
    along_mean = mean ? team.Reduce(along_mean, Adds()) / end : 0;
    along_unit = team.Reduce(along_unit, Adds()) / end;
    TENON_OWN_PACKS(first, team, T, end) {
      const Pack<T> x = in.Read<T>(first, end), w = ReadOr<T>(weight, first, end, 1);
      Pack<T> grad = grad_out.Read<T>(first, end);
      TENON_LANES(i, T) {
        grad[i] = scale * (grad[i] * w[i] - along_mean - (x[i] - centre) * scale * along_unit);
      }
      grad_in.Write(first, end, grad);
    }
  }

  Rows<3> rows;
  StridedSpan weight, mean, rstd;
};

// The gradients of the weight and the bias over `share` rows, for one pack of columns.
template <typename T>
struct NormColumns {
  TENON_INLINE void operator()(int64_t number) const {
    const int64_t end = rows.length, packs = DivideUp(end, kLanes<T>), part = number / packs;
    const int64_t first = (number - part * packs) * kLanes<T>;
    const int64_t last_row = Smaller((part + 1) * share, rows.starts.Count());
    Pack<T> for_weight = Pack<T>::Of(0), for_bias = Pack<T>::Of(0);
    for (int64_t row = part * share; row < last_row; ++row) {
      const std::array<StridedSpan, 3> spans = rows[row];
      const Pack<T> x = spans[0].Read<T>(first, end), grad = spans[1].Read<T>(first, end);
      const T centre = mean ? mean.Get<T>(row) : 0, scale = rstd.Get<T>(row);
      TENON_LANES(i, T) {
        for_weight[i] += grad[i] * ((x[i] - centre) * scale);
        for_bias[i] += grad[i];
      }
    }
    sums.From(2 * part * end).Write(first, end, for_weight);
    sums.From((2 * part + 1) * end).Write(first, end, for_bias);
  }

  Rows<3> rows;
  StridedSpan mean, rstd, sums;
  int64_t share;
};

template <typename T>
void NormIn(Call& call, const TenonNorm& args) {
  ForEachRow<T>(call,
                NormRow<T>{Rows<2>::Of({args.out, args.in}, 1), StridedSpan::Along(args.weight),
                           StridedSpan::Along(args.bias), StridedSpan::Along(args.mean),
                           StridedSpan::Along(args.rstd), T(args.epsilon)});
}

template <typename T>
void NormBackwardIn(Call& call, const TenonNorm& args) {
  constexpr int64_t kLeastRows = 16;
  const auto rows = Rows<3>::Of({args.in, args.grad_out, args.grad_in}, 1);
  const StridedSpan mean = StridedSpan::Along(args.mean), rstd = StridedSpan::Along(args.rstd);
  if (args.grad_in != nullptr) {
    ForEachRow<T>(call, NormRowBackward<T>{rows, StridedSpan::Along(args.weight), mean, rstd});
  }
  if (args.grad_weight == nullptr && args.grad_bias == nullptr) return;
  const int64_t count = rows.starts.Count(), packs = DivideUp(rows.length, kLanes<T>);
  const int64_t share = std::max(kLeastRows, count * packs / kBusyThreads);
  const int64_t parts = std::max<int64_t>(DivideUp(count, share), 1);
  const Tensor sums = call.Scratch(kDtypeOf<T>, {parts, 2, rows.length});
  ForEach(call, parts * packs, NormColumns<T>{rows, mean, rstd, StridedSpan::Of(sums), share});
  for (const int which : {0, 1}) {
    const Tensor grad = which == 0 ? args.grad_weight : args.grad_bias;
    if (!grad) continue;
    Sum(call, grad.As({1, 1, rows.length}, {0, 0, grad.strides[0]}), sums.Narrowed(1, which, 1));
  }
}

}  // namespace

bool Norm(Call& call, const TenonNorm& args) {
  TENON_IN_FLOATING(WidestOf({args.out, args.in, args.rstd}), NormIn, call, args);
  return true;
}

bool NormBackward(Call& call, const TenonNorm& args) {
  TENON_IN_FLOATING(WidestOf({args.in, args.grad_in, args.grad_weight, args.grad_bias}),
                    NormBackwardIn, call, args);
  return true;
}

}  // namespace tenon::cuda
