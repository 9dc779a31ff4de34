// Kernels that move elements, most of them by an index that may be out of range.
#include <bit>

#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/grid.cuh"
#include "drivers/cuda/kernels/support/layout.cuh"

namespace tenon::cuda {
namespace {

struct Lookup {
  // The index at `offset`, or -1 for a bad one, which it reports.
  __device__ int64_t At(int64_t offset) const {
    const int64_t found = index.Get<int64_t>(offset);
    if (found >= (wrap ? -size : 0) && found < size) return found < 0 ? found + size : found;
    reporter.Post(Fault::kIndex, found, size);
    return -1;
  }

  Strip index;
  int64_t size;
  bool wrap;
  Reporter reporter;
};

struct alignas(16) Sixteen {
  uint64_t halves[2];
};

// Offsets and steps are in bytes here, and the index's in elements.
struct Route {
  Layout<3> layout;  // Of to, from and the index.
  char* to;
  const char* from;
  int64_t to_step, from_step;  // For each unit of the index.
  Lookup lookup;
};

template <typename Word>
struct Move {
  __device__ void operator()(int64_t number) const {
    int64_t room;
    const Offsets<3> at = route.layout.Find(number, sizeof(Word), room);
    const int64_t index = route.lookup.index ? route.lookup.At(at[2]) : 0;
    if (index < 0) return;
    *reinterpret_cast<Word*>(route.to + at[0] + index * route.to_step) =
        *reinterpret_cast<const Word*>(route.from + at[1] + index * route.from_step);
  }

  Route route;
};

// An element's bytes become one more dimension, which merges with the next where both tensors are
// dense. Threads then move the widest words that every address allows.
void MoveBits(Call& call, const Tensor& to, const Tensor& from, const Tensor& index, Route route) {
  const int64_t size = ElementSize(to.dtype);
  const auto in_bytes = [size](Dims strides) {
    for (int64_t& stride : strides) stride *= size;
    strides.push_back(1);
    return strides;
  };
  const Dims to_strides = in_bytes(to.strides), from_strides = in_bytes(from.strides);
  Dims shape = to.shape, index_strides = index.strides;
  shape.push_back(size);
  index_strides.resize(shape.size());
  // A scatter's table has a zero stride, and so no order of its own to follow.
  route.layout = Layout<3>::Of(shape, {&to_strides, &from_strides, &index_strides},
                               route.to_step != 0 ? Order::kRowMajor : Order::kByMemory);
  route.to = to.data;
  route.from = from.data;
  route.to_step *= size;
  route.from_step *= size;

  const Layout<3>& layout = route.layout;
  const int64_t* inner = layout.strides[0];
  uint64_t multiples = reinterpret_cast<uintptr_t>(to.data) |
                       reinterpret_cast<uintptr_t>(from.data) | route.to_step | route.from_step |
                       (inner[0] == 1 && inner[1] == 1 && inner[2] == 0 ? layout.sizes[0] : 1);
  for (int dim = 1; dim < layout.rank; ++dim) {
    multiples |= layout.strides[dim][0] | layout.strides[dim][1];
  }
  // clang-format off
  switch (1 << std::countr_zero(multiples | 16)) {
    case 1: return ForEach(call, layout.Count(1), Move<uint8_t>{route});
    case 2: return ForEach(call, layout.Count(2), Move<uint16_t>{route});
    case 4: return ForEach(call, layout.Count(4), Move<uint32_t>{route});
    case 8: return ForEach(call, layout.Count(8), Move<uint64_t>{route});
    default: return ForEach(call, layout.Count(16), Move<Sixteen>{route});
  }
  // clang-format on
}

// The table at the places of the values, before the index moves them along `dim`.
Tensor StartsOf(const Tensor& table, const Tensor& values, int dim) {
  Tensor starts = table.As(values.shape, table.strides);
  starts.strides[dim] = 0;
  return starts;
}

Lookup LookupOf(const TenonIndex& args, const Reporter& reporter) {
  return {Strip::Of(args.index), args.table->shape[args.dim], args.wrap != 0, reporter};
}

template <typename T>
struct Accumulate {
  __device__ void operator()(int64_t number) const {
    const Offsets<3> at = layout.Find(number);
    const int64_t index = lookup.At(at[2]);
    if (index >= 0) AtomicAdd(table + at[1] + index * step, values.Get<T>(at[0]));
  }

  Layout<3> layout;
  Strip values;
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
            Accumulate<T>{layout, Strip::Of(values), reinterpret_cast<T*>(table.data),
                          table.strides[args.dim], LookupOf(args, reporter)});
  });
}

// Both passes of the loss: each takes one element of a row, scaled by its class's weight.
struct Pick {
  __device__ void operator()(int64_t row) const {
    const int64_t chosen = target.index.Get<int64_t>(row) == ignored ? -1 : target.At(row);
    const double scale = chosen < 0 ? 0 : weight ? weight.Get<double>(chosen) : 1;
    const Strip classes = matrix.From(row * row_stride);
    if (row_weight) {
      per_row.Put(row, chosen < 0 ? 0 : -scale * classes.Get<double>(chosen));
      row_weight.Put(row, scale);
    } else if (chosen >= 0) {
      classes.Put(chosen, -scale * per_row.Get<double>(row));
    }
  }

  Strip matrix, per_row, row_weight, weight;
  int64_t row_stride, ignored;
  Lookup target;
};

void RunPick(Call& call, const TenonLoss& args, const Tensor& matrix, const Tensor& per_row,
             const Tensor& row_weight) {
  call.Checked([&](const Reporter& reporter) {
    ForEach(
        call, matrix.shape[0],
        Pick{Strip::Of(matrix, matrix.strides[1]), Strip::Along(per_row), Strip::Along(row_weight),
             Strip::Along(args.weight), matrix.strides[0], args.ignore_index,
             Lookup{Strip::Along(args.target), matrix.shape[1], false, reporter}});
  });
}

struct CompareLength {
  __device__ void operator()(int64_t) const {
    if (*sent == expected) return;
    for (const Reporter& reporter : reporters)
      reporter.Post(Fault::kMessageLength, *sent, expected);
  }

  const int64_t* sent;
  int64_t expected;
  Reporter reporters[2];
};

}  // namespace

void CopyBits(Call& call, const Tensor& out, const Tensor& in) { MoveBits(call, out, in, {}, {}); }

bool Gather(Call& call, const TenonIndex& args) {
  const Tensor table = args.table, values = args.values;
  call.Checked([&](const Reporter& reporter) {
    MoveBits(call, values, StartsOf(table, values, args.dim), args.index,
             {.from_step = table.strides[args.dim], .lookup = LookupOf(args, reporter)});
  });
  return true;
}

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

bool Loss(Call& call, const TenonLoss& args) {
  RunPick(call, args, args.in, args.out, args.row_weight);
  return true;
}

bool LossBackward(Call& call, const TenonLoss& args) {
  FillWith(call, args.grad_in, 0);
  RunPick(call, args, args.grad_in, args.grad_out, {});
  return true;
}

void ExpectLength(Call& call, const Tensor& sent, int64_t expected, Fault* group) {
  call.Checked([&](const Reporter& reporter) {
    ForEach(call, 1,
            CompareLength{reinterpret_cast<const int64_t*>(sent.data),
                          expected,
                          {reporter, {group, 1, "an exchange"}}});
  });
}

}  // namespace tenon::cuda
