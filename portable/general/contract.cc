#include "portable/general/contract.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <span>

#include "portable/general/map.h"
#include "portable/general/program.h"
#include "portable/general/reduce.h"

namespace tenon::portable {
namespace {

int64_t CountOf(std::span<const Axis> axes) {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  return count;
}

// The sizes that contract.cl works in.
struct Tiling {
  Tiling(const TenonTarget& target, TenonDtype compute, bool specialised) {
    const int64_t size = drivers::ElementSize(compute);
    if (target.group_size == 1 && specialised) {
      // Sixteen of AVX-512's 32 registers hold sums, and twelve of a narrower unit's.
      vector = std::max<int64_t>(target.vector_width * 4 / size, 1);
      rows = target.vector_width == 16 ? 8 : 6;
      vectors = vector > 1 ? 2 : 4;
      m = 32 * rows, n = 128, k = 128;
      while (m > 4 * rows && (m + n + 32) * (k + 16) * size > int64_t(target.shared_bytes) / 2) {
        m /= 2, n = std::max<int64_t>(n / 2, 32), k /= 2;
      }
    } else if (target.group_size >= 64) {
      m = n = 64, k = 64 / size;
    }
  }

  int64_t rows = 4, vectors = 4, vector = 1;  // Of a block, whose sums stay in registers.
  int64_t m = 32, n = 32, k = 16;             // Of a group's tile.
};

// `out` of the parts lie `part_stride` apart.
void Launch(Call& call, const Contraction& c, bool specialised, const Tiling& tiling,
            int64_t height, int64_t slice, int64_t part_stride) {
  Program program(call, Wide(c.a.dtype), specialised);
  const int64_t columns = CountOf(c.n), depth = CountOf(c.k);
  const int64_t parts = std::max<int64_t>(CeilDiv(depth, slice), 1);
  program.Define("ROWS", tiling.rows);
  program.Define("VECTORS", tiling.vectors);
  program.Define("VECTOR", tiling.vector);
  program.Define("TILE_M", tiling.m);
  program.Define("TILE_N", tiling.n);
  program.Define("TILE_K", tiling.k);
  program.Define("WINDOWED", c.window.has_value());
  // Each tile is read along the direction in which its tensor lies.
  const auto along_k = [&](int64_t k_stride, int64_t other) {
    return specialised && k_stride != 0 && (other == 0 || std::abs(k_stride) <= std::abs(other));
  };
  const bool a_along_k = along_k(c.k[3].a, c.m.a), b_along_k = along_k(c.k[3].b, c.n[3].b);
  program.Define("A_ALONG_K", a_along_k);
  program.Define("B_ALONG_K", b_along_k);
  if (!c.window) {
    program.Define("A_STEP", program.Step(a_along_k ? c.k[3].a : c.m.a));
    program.Define("B_STEP", program.Step(b_along_k ? c.k[3].b : c.n[3].b));
    program.Define("OUT_STEP", program.Step(c.n[3].out));
    program.Define("BIAS_STEP", program.Step(c.bias ? c.n[3].bias : 1));
  }
  program.Define("A", program.RefTo(c.a, "0"));
  program.Define("B", program.RefTo(c.b, "0"));
  program.Define("OUT", program.RefTo(c.out, "0"));
  program.Define("BIAS", program.RefTo(c.bias ? c.bias : c.out, "0"));
  program.Argument("ALPHA", program.WordOf(Number("", c.alpha)));
  program.Argument("BETA", program.WordOf(Number("", c.bias ? c.beta : 0)));
  program.Argument("HEIGHT", height);
  program.Argument("ALL_COLUMNS", columns);
  program.Argument("DEPTH", depth);
  program.Argument("SLICE", slice);
  program.Argument("PARTS", parts);
  program.Argument("PART_STRIDE", part_stride);
  const auto describe = [&](std::string_view name, std::span<const Axis> axes, bool windowed) {
    program.Define(name, program.next_word());
    for (const Axis& axis : axes) {
      for (const int64_t word : {axis.size, axis.a, axis.b, axis.out, axis.bias})
        program.Word(word);
      for (int d = 0; d < 3 && windowed; ++d) program.Word(axis.window[d]);
    }
  };
  const size_t rank = c.window ? 4 : 1;
  describe("BATCH_AXES", c.batch, false);
  describe("M_AXIS", {&c.m, 1}, false);
  describe("N_AXES", std::span(c.n).last(rank), c.window.has_value());
  describe("K_AXES", std::span(c.k).last(rank), c.window.has_value());
  if (c.window) {
    program.Define("WINDOW", program.next_word());
    for (const Triple& each : {c.window->origin, c.window->extent}) {
      for (const int64_t word : each) program.Word(word);
    }
  }
  program.Launch("contract.cl", {},
                 CountOf(c.batch) * CeilDiv(c.m.size, height) * CeilDiv(columns, tiling.n) * parts);
}

// The kernel keeps coordinates in 32 bits.
bool CoordinatesFit(const Contraction& c) {
  for (int d = 0; d < 3; ++d) {
    double reach = std::abs(c.window->origin[d]) + c.window->extent[d];
    for (const auto* axes : {&c.n, &c.k}) {
      for (const Axis& axis : *axes) reach += double(axis.size) * std::abs(axis.window[d]);
    }
    if (reach >= INT32_MAX) return false;
  }
  return true;
}

// With one row, as in a depthwise convolution or a step of decoding, nothing in a tile would be
// used twice. So this is a plain reduction.
void ContractOneRow(Call& call, const Contraction& c) {
  std::vector<Axis> axes(c.batch.begin(), c.batch.end());
  axes.insert(axes.end(), c.n.begin(), c.n.end());
  const size_t result_axes = axes.size();
  axes.insert(axes.end(), c.k.begin(), c.k.end());
  const auto listed = [&](auto field) {
    Dims numbers;
    for (const Axis& axis : axes) numbers.push_back(std::invoke(field, axis));
    return numbers;
  };
  const Dims shape = listed(&Axis::size);
  Dims kept = shape;
  std::fill(kept.begin() + result_axes, kept.end(), 1);
  Operands operands = {Ref("b", c.b.As(shape, listed(&Axis::b))),
                       In("a", c.a.As(shape, listed(&Axis::a))),
                       Ref("out", c.out.As(kept, listed(&Axis::out))),
                       InOr("bias", c.beta != 0 ? c.bias.As(kept, listed(&Axis::bias)) : View(), 0),
                       Number("alpha", c.alpha),
                       Number("beta", c.beta)};
  Reduction sum = {Reducer::kSum, "a * get(b, 0)", "put(out, 0, alpha * total + beta * bias);"};
  if (c.window) {
    for (int d = 0; const char* name : {"z", "y", "x"}) {
      operands.push_back(
          Position(name, shape, listed([&](const Axis& axis) { return axis.window[d]; })));
      ++d;
    }
    operands.insert(operands.end(),
                    {Longs("origin", c.window->origin), Longs("extent", c.window->extent)});
    sum.term =
        "a * (((u32)(z + origin.at[0]) < (u32)extent.at[0]) & ((u32)(y + origin.at[1]) < "
        "(u32)extent.at[1]) & "
        "((u32)(x + origin.at[2]) < (u32)extent.at[2]) ? get(b, 0) : 0)";
  }
  Reduce(call, Wide(c.a.dtype), shape, kept, sum, operands);
}

}  // namespace

void Contract(Call& call, const Contraction& c) {
  const int64_t batch = CountOf(c.batch), columns = CountOf(c.n), depth = CountOf(c.k);
  const int64_t results = batch * c.m.size * columns;
  if (results == 0) return;
  DeclineUnless(!c.window || CoordinatesFit(c));
  const TenonDtype compute = Wide(c.a.dtype);
  const bool specialised = depth >= 64 * kWorthSpecialising / results;
  if (specialised && c.m.size == 1) return ContractOneRow(call, c);
  const Tiling tiling(call.target(), compute, specialised);

  // Where there are few tiles, make them lower, and then share out the terms of each.
  const auto tiles = [&](int64_t height) {
    return batch * CeilDiv(c.m.size, height) * CeilDiv(columns, tiling.n);
  };
  int64_t height = tiling.m;
  while (call.serial() && height > 8 * tiling.rows && 2 * tiles(height) < call.busy_groups()) {
    height /= 2;
  }
  // Every sum is also cut now and then, since rounding errors grow with its length.
  const int64_t parts = std::max(std::min(call.busy_groups() / tiles(height), depth / 1024),
                                 depth / (1024 * tiling.k));
  if (parts <= 1)
    return Launch(call, c, specialised, tiling, height, std::max<int64_t>(depth, 1), 0);

  const int64_t slice = CeilDiv(depth, parts * tiling.k) * tiling.k;
  Contraction partial = c;
  std::vector<Axis*> axes;
  axes.reserve(partial.batch.size() + 1 + partial.n.size());
  for (Axis& axis : partial.batch) axes.push_back(&axis);
  axes.push_back(&partial.m);
  for (Axis& axis : partial.n) axes.push_back(&axis);
  Dims shape, out_strides, bias_strides;
  for (const Axis* axis : axes) {
    shape.push_back(axis->size);
    out_strides.push_back(axis->out);
    bias_strides.push_back(axis->bias);
  }
  const int64_t count = CeilDiv(depth, slice);
  const View sums = call.Scratch(Inserted(shape, 0, count), compute);
  for (size_t dim = 0; dim < axes.size(); ++dim) axes[dim]->out = sums.strides[dim + 1];
  partial.out = sums, partial.bias = {}, partial.alpha = 1;
  Launch(call, partial, specialised, tiling, height, slice, results);
  Map(call, compute, shape,
      {"T sum = 0; for (i64 part = 0; part < parts; ++part) sum += get(sums, part * part_stride); "
       "put(out, 0, alpha * sum + beta * bias);"},
      {Ref("out", c.out.As(shape, out_strides)), Ref("sums", sums.Selected(0, 0)),
       InOr("bias", c.beta != 0 ? c.bias.As(shape, bias_strides) : View(), 0),
       Number("alpha", c.alpha), Number("beta", c.beta), Long("parts", count),
       Long("part_stride", results)},
      count);
  call.Release(sums);
}

void MatrixProduct(Call& call, const View& out, const View& a, const View& b, double alpha,
                   const View& bias, double beta) {
  const auto stride = [](const View& view, int dim) {
    return view && view.shape[dim] != 1 ? view.strides[dim] : 0;
  };
  const int m = out.rank() - 2, n = m + 1;
  Contraction c{out, a, b, bias, alpha, beta};
  for (int dim = 0; dim < m; ++dim) {
    c.batch.at(dim) = {out.shape[dim], stride(a, dim), stride(b, dim), stride(out, dim),
                       stride(bias, dim)};
  }
  c.m = {out.shape[m], stride(a, m), 0, stride(out, m), stride(bias, m)};
  c.n[3] = {out.shape[n], 0, stride(b, n), stride(out, n), stride(bias, n)};
  c.k[3] = {a.shape[n], stride(a, n), stride(b, m)};
  Contract(call, c);
}

}  // namespace tenon::portable
