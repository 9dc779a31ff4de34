// Reductions. None uses atomics, so each gives the same bits on every run.
#include <limits>

#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/layout.cuh"
#include "drivers/cuda/kernels/support/team.cuh"

namespace tenon::cuda {
namespace {

// A reduction is cut into parts only while each thread keeps this many loads.
constexpr int64_t kLeastLoads = 32;

template <typename T>
TENON_OUT_OF_LINE T Power(T base, T exponent) {
  return std::pow(base, exponent);
}

// A long reduction takes several passes. The first lifts the elements, and the last finishes.
template <typename T>
struct Fold {
  TENON_INLINE T Lift(T x) const {
    if (op == TENON_REDUCE_ANY || op == TENON_REDUCE_ALL) return x != 0;
    if constexpr (std::is_floating_point_v<T>) {
      if (op == TENON_REDUCE_NORM && first) return p == 2 ? x * x : Power(std::abs(x), p);
    }
    return x;
  }
  TENON_INLINE T operator()(T a, T b) const {
    if (op == TENON_REDUCE_MAX || op == TENON_REDUCE_ANY) return Larger(a, b);
    return op == TENON_REDUCE_MIN || op == TENON_REDUCE_ALL ? Smaller(a, b) : Plus(a, b);
  }
  TENON_INLINE T Finish(T x) const {
    if constexpr (std::is_floating_point_v<T>) {
      if (op == TENON_REDUCE_MEAN && last) return x / count;
      if (op == TENON_REDUCE_NORM && last) return p == 2 ? std::sqrt(x) : Power(x, 1 / p);
    }
    return x;
  }

  int op;
  T identity, p, count;
  bool first, last;
};

template <typename T>
constexpr T Extreme(bool highest) {
  using Limits = std::numeric_limits<T>;
  if (Limits::has_infinity) return highest ? Limits::infinity() : -Limits::infinity();
  return highest ? Limits::max() : Limits::lowest();
}

struct Reduction {
  static Reduction Of(const Tensor& out, const Tensor& in, Order order) {
    Dims shape = in.shape;
    for (int dim = 0; dim < in.rank(); ++dim) shape[dim] = out.shape[dim] == 1 ? shape[dim] : 1;
    return {Layout<2>::Of(out.shape, {&in.strides, &out.strides}, Order::kByMemory),
            Layout<1>::Of(shape, {&in.strides}, order), StridedSpan::Of(in), StridedSpan::Of(out)};
  }

  Layout<2> kept;  // Of in and out.
  Layout<1> reduced;
  StridedSpan in, out;
  // Part n takes `share` pieces of the reduced elements, and writes at n * part_stride in `out`.
  int64_t share, part_stride;
};

// A team for each part of a result, with packs along the reduced elements.
template <typename T>
struct FoldAlong {
  __device__ void operator()(const Team& team, int64_t number) const {
    const int64_t results = r.kept.Count(), part = number / results;
    const Offsets<2> at = r.kept.Find(number - part * results);
    const int64_t end = Smaller((part + 1) * r.share, r.reduced.Count(kLanes<T>));
    T total = fold.identity;
    for (int64_t piece = part * r.share + team.rank; piece < end; piece += team.size) {
      int64_t room;
      const int64_t offset = r.reduced.Find(piece, kLanes<T>, room)[0];
      const Pack<T> x = r.in.From(at[0] + offset).Read<T>(0, room);
      TENON_LANES(i, T) {
        if (i < room) total = fold(total, fold.Lift(x[i]));
      }
    }
    total = team.Reduce(total, fold);
    if (team.rank == 0) r.out.From(at[1] + part * r.part_stride).Put(0, fold.Finish(total));
  }

  Reduction r;
  Fold<T> fold;
};

// A thread for each part of a pack of results, for when those are what lies close in memory.
template <typename T>
struct FoldAcross {
  __device__ void operator()(int64_t number) const {
    const int64_t packs = r.kept.Count(kLanes<T>), part = number / packs;
    int64_t room;
    const Offsets<2> at = r.kept.Find(number - part * packs, kLanes<T>, room);
    const int64_t end = Smaller((part + 1) * r.share, r.reduced.Count());
    Pack<T> totals = Pack<T>::Of(fold.identity);
    for (int64_t piece = part * r.share; piece < end; ++piece) {
      const Pack<T> x = r.in.From(at[0] + r.reduced.Find(piece)[0]).Read<T>(0, room);
      TENON_LANES(i, T) totals[i] = fold(totals[i], fold.Lift(x[i]));
    }
    TENON_LANES(i, T) totals[i] = fold.Finish(totals[i]);
    r.out.From(at[1] + part * r.part_stride).Write(0, room, totals);
  }

  Reduction r;
  Fold<T> fold;
};

template <typename T>
void RunFold(Call& call, const Reduction& whole, Fold<T> fold) {
  const bool across =
      whole.kept.sizes[0] >= 8 && whole.kept.strides[0][0] < whole.reduced.strides[0][0];
  const int64_t results = whole.kept.Count(across ? kLanes<T> : 1);
  const int64_t pieces = whole.reduced.Count(across ? 1 : kLanes<T>);
  const int team = across ? 1 : TeamFor(pieces);
  const int64_t wanted = std::min(kBusyThreads / (results * team), pieces / (team * kLeastLoads));
  Reduction pass = whole, next = whole;
  pass.share = DivideUp(pieces, std::max<int64_t>(wanted, 1));
  const int64_t parts = DivideUp(pieces, pass.share);
  if (parts > 1) {
    pass.part_stride = whole.kept.Count();
    pass.out = next.in = StridedSpan::Of(call.Scratch(kDtypeOf<T>, {parts, pass.part_stride}));
    for (int64_t dim = 0, stride = 1; dim < whole.kept.rank; stride *= whole.kept.sizes[dim++]) {
      pass.kept.strides[dim][1] = next.kept.strides[dim][0] = stride;
    }
    next.reduced = {1, {parts}, {{pass.part_stride}}};
  }
  pass.in.step = across ? pass.kept.strides[0][0] : pass.reduced.strides[0][0];
  pass.out.step = pass.kept.strides[0][1];
  fold.last = parts == 1;
  if (across) {
    ForEach(call, results * parts, FoldAcross<T>{pass, fold});
  } else {
    ForEachInTeams(call, results * parts, team, FoldAlong<T>{pass, fold});
  }
  fold.first = false;
  if (parts > 1) RunFold(call, next, fold);
}

template <typename T>
void FoldIn(Call& call, int op, double p, const Tensor& out, const Tensor& in) {
  const bool extreme = op == TENON_REDUCE_MAX || op == TENON_REDUCE_MIN;
  const T identity = extreme ? Extreme<T>(op == TENON_REDUCE_MIN) : T(op == TENON_REDUCE_ALL);
  const int64_t count = in.count() / out.count();
  RunFold(call, Reduction::Of(out, in, Order::kByMemory),
          Fold<T>{op, identity, T(op == TENON_REDUCE_NORM ? p : 0), T(count), true});
}

template <typename T>
struct Candidate {
  T value;
  int64_t place;
};

// A NaN beats every number, and the first of equals wins.
struct TakesBetter {
  template <typename T>
  TENON_INLINE Candidate<T> operator()(const Candidate<T>& a, const Candidate<T>& b) const {
    const bool a_nan = a.value != a.value, b_nan = b.value != b.value;
    if (a_nan != b_nan) return a_nan ? a : b;
    return (a_nan || a.value == b.value ? a.place < b.place : a.value > b.value) ? a : b;
  }
};

template <typename T>
struct ArgMax {
  __device__ void operator()(const Team& team, int64_t number) const {
    const Offsets<2> at = r.kept.Find(number);
    const int64_t count = r.reduced.Count();
    Candidate<T> best{lowest, count};
    for (int64_t place = team.rank; place < count; place += team.size) {
      best = TakesBetter()(best, {r.in.Get<T>(at[0] + r.reduced.Find(place)[0]), place});
    }
    best = team.Reduce(best, TakesBetter());
    if (team.rank == 0) r.out.Put(at[1], best.place);
  }

  Reduction r;
  T lowest;
};

template <typename T>
void ArgMaxIn(Call& call, const Tensor& out, const Tensor& in) {
  const Reduction r = Reduction::Of(out, in, Order::kRowMajor);
  ForEachInTeams(call, out.count(), TeamFor(r.reduced.Count()), ArgMax<T>{r, Extreme<T>(false)});
}

}  // namespace

void Sum(Call& call, const Tensor& out, const Tensor& in) {
  TENON_IN_REAL(in.dtype, FoldIn, call, TENON_REDUCE_SUM, 0, out, in);
}

bool Reduce(Call& call, const TenonReduce& args) {
  const Tensor out = args.out, in = args.in;
  const bool fractional = args.op == TENON_REDUCE_MEAN || args.op == TENON_REDUCE_NORM;
  if (IsComplex(in.dtype) || IsComplex(out.dtype) || (fractional && !IsFloating(in.dtype)) ||
      args.op < TENON_REDUCE_SUM || args.op > TENON_REDUCE_ALL) {
    return false;
  }
  if (args.op == TENON_REDUCE_ARGMAX) {
    TENON_IN_REAL(in.dtype, ArgMaxIn, call, out, in);
  } else {
    const TenonDtype wide =
        IsFloating(in.dtype) && out.dtype == TENON_FLOAT64 ? out.dtype : in.dtype;
    TENON_IN_REAL(wide, FoldIn, call, args.op, args.p, out, in);
  }
  return true;
}

}  // namespace tenon::cuda
