// Running sums. They use no atomics, and so give the same bits on every run.
#include <type_traits>

#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/layout.cuh"
#include "drivers/cuda/kernels/support/team.cuh"

namespace tenon::cuda {
namespace {

template <typename T>
struct RunningSum {
  // Integers must wrap around, and CUB adds with `+`, whose signed overflow is undefined.
  using Sum = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

  __device__ void operator()(const Team& team, int64_t row) const {
    const auto [out, in] = rows[row];
    Sum before = 0;
    for (int64_t first = 0; first < rows.length; first += team.size) {
      const int64_t i = first + team.rank;
      Sum total;
      const Sum sum = team.InclusiveSum<Sum>(i < rows.length ? in.template Get<T>(i) : 0, total);
      if (i < rows.length) out.Put(i, static_cast<T>(before + sum));
      before += total;
    }
  }

  Rows<2> rows;
};

}  // namespace

bool Scan(Call& call, const TenonScan& args) {
  if (IsComplex(args.in->dtype) || IsComplex(args.out->dtype)) return false;
  const auto rows = Rows<2>::Of({args.out, args.in}, args.dim);
  const int64_t count = rows.starts.Count();
  // With rows enough side by side, a thread for each reads memory in the best order.
  const int team = rows.spans[0].step != 1 && count >= kBusyThreads / 16 ? 1 : TeamFor(rows.length);
  if (IsFloating(args.in->dtype)) {
    ForEachInTeams(call, count, team, RunningSum<double>{rows});
  } else {
    ForEachInTeams(call, count, team, RunningSum<int64_t>{rows});
  }
  return true;
}

}  // namespace tenon::cuda
