#include "drivers/host/kernels/support/packed_gemm.h"

#include <algorithm>
#include <cstdint>

#include "drivers/host/kernels/support/packing.h"

namespace tenon::host {
namespace {

// Of a block whose sums cannot be kept in the result.
constexpr int64_t kMostBufferedColumns = 1024;
constexpr int64_t kMultiplyAddsPerThread = 1 << 19;

// The least multiple of `unit` that covers `count` in `parts`.
int64_t PartOf(int64_t count, int64_t parts, int64_t unit) {
  return CeilingOf(count, parts * unit) * unit;
}

bool HasFloatRows(const Matrices& m) {
  return m.dtype == TENON_FLOAT32 && (m.column_stride == 1 || m.columns == 1);
}

// A task is one block of the result, or a run of small matrices. The sums are cut by their length
// alone, so the result does not depend on the number of threads.
struct Blocking {
  Blocking(const TenonCore* core, const Tiles& tiles, const Gemm& gemm, const Matrices* bias)
      : core(core),
        tiles(tiles),
        gemm(gemm),
        bias(bias),
        buffered(!HasFloatRows(gemm.out)),
        depth(std::min(gemm.a.columns,
                       PartOf(gemm.a.columns, CeilingOf(gemm.a.columns, tiles.block_terms), 16))),
        down(CeilingOf(gemm.out.rows, tiles.block_rows)),
        across(buffered ? CeilingOf(gemm.out.columns, kMostBufferedColumns) : 1) {
    const int64_t work = gemm.out.batch * gemm.MultiplyAdds();
    run = CeilingOf(kMultiplyAddsPerThread / 2, gemm.MultiplyAdds());
    threads = std::clamp<int64_t>(work / kMultiplyAddsPerThread, 1, core->thread_count());
    while (tasks() % threads != 0 && tasks() < 8 * threads && std::max(height(), width()) > 64) {
      ++(height() > width() ? down : across);
    }
  }

  int64_t tasks() const { return CeilingOf(gemm.out.batch, run) * down * across; }
  int64_t height() const { return PartOf(gemm.out.rows, down, tiles.rows); }
  int64_t width() const { return PartOf(gemm.out.columns, across, tiles.columns); }

  const TenonCore* core;
  const Tiles& tiles;
  const Gemm& gemm;
  const Matrices* bias;
  bool buffered;
  int64_t depth, down, across, run, threads;
};

class BlockWorker {
 public:
  BlockWorker(Workspace& space, const Blocking& blocking)
      : p_(blocking),
        tiles_(p_.tiles),
        a_room_(Row(space.Take(1, p_.height() * (p_.depth + 32)))),
        panel_(Row(space.Take(1, p_.depth * tiles_.columns))),
        sums_(space.Take(p_.buffered ? p_.height() : 0, p_.width())) {}

  void Run(int64_t task) const {
    const Matrices& out = p_.gemm.out;
    const int64_t first = task / p_.across / p_.down * p_.run;
    const int64_t height = p_.height(), row = task / p_.across % p_.down * height;
    const int64_t width = p_.width(), column = task % p_.across * width;
    if (row >= out.rows || column >= out.columns) return;
    for (int64_t matrix = first; matrix < std::min(first + p_.run, out.batch); ++matrix) {
      Multiply(matrix, row, column, height, width);
    }
  }

 private:
  void Multiply(int64_t matrix, int64_t row, int64_t column, int64_t height, int64_t width) const {
    const Gemm& gemm = p_.gemm;
    const Matrices out = gemm.out.One(matrix).Block(row, column, height, width);
    const Matrices a = gemm.a.One(matrix).Block(row, 0, height, gemm.a.columns);
    const Matrices b = gemm.b.One(matrix).Block(0, column, gemm.b.rows, width);
    const Matrices sums = p_.buffered ? sums_.Block(0, 0, out.rows, out.columns) : out;
    Matrices added = sums;
    if (p_.bias != nullptr) {
      const Matrices bias = p_.bias->One(matrix).Block(row, column, height, width);
      if (HasFloatRows(bias)) {
        added = bias;
      } else if (bias.data != sums.data) {
        CopyMatrices(p_.core, sums, bias);
      }
    }
    for (int64_t term = 0; term < a.columns; term += p_.depth) {
      Strip strip = {.rows = out.rows,
                     .out_pitch = sums.row_stride,
                     .added_pitch = added.row_stride,
                     .alpha = gemm.alpha,
                     .beta = term == 0 ? gemm.beta : 1};
      PlaceRows(strip, a.Block(0, term, a.rows, p_.depth), b.columns);
      for (int64_t first = 0; first < b.columns; first += tiles_.columns) {
        const Matrices panel = b.Block(term, first, p_.depth, tiles_.columns);
        PlacePanel(strip, panel);
        strip.out = Row(sums) + first;
        strip.added = Row(added) + first;
        strip.next = first + tiles_.columns < b.columns ? LinesOf(b, term, first + panel.columns)
                                                        : LinesOf(b, term + p_.depth, 0);
        tiles_.multiply(strip);
      }
      added = sums;
    }
    if (p_.buffered) CopyMatrices(p_.core, out, sums);
  }

  // Rows of float32 serve where they lie, unless they would evict each other from the cache and
  // enough columns share the cost of a copy.
  void PlaceRows(Strip& strip, const Matrices& a, int64_t columns) const {
    strip.terms = a.columns;
    strip.a = a_room_;
    if (a.column_stride != 1 && a.columns > 1) {
      strip.a_row_stride = 1;
      strip.a_term_stride = tiles_.rows;
      strip.a_tile_stride = a.columns * tiles_.rows + kPackingOverrun;
      return PackColumns(a_room_, tiles_.rows, strip.a_tile_stride, a);
    }
    if (a.dtype == TENON_FLOAT32 && (a.row_stride % 512 != 0 || columns < 128)) {
      strip.a = Row(a);
      strip.a_row_stride = a.row_stride;
    } else {
      strip.a_row_stride = PaddedPitch(CeilingOf(a.columns, 16) * 16);
      PackPanel(a_room_, strip.a_row_stride, 8, a);
    }
    strip.a_term_stride = 1;
    strip.a_tile_stride = tiles_.rows * strip.a_row_stride;
  }

  void PlacePanel(Strip& strip, const Matrices& b) const {
    const bool as_it_lies = HasFloatRows(b) && b.columns % tiles_.lanes == 0;
    if (!as_it_lies) PackPanel(panel_, tiles_.columns, tiles_.lanes, b);
    strip.columns = b.columns;
    strip.b = as_it_lies ? Row(b) : panel_;
    strip.b_pitch = as_it_lies ? b.row_stride : tiles_.columns;
    strip.panel = as_it_lies ? panel_ : nullptr;
  }

  // Of the panel that starts there, if any does.
  CacheLines LinesOf(const Matrices& b, int64_t term, int64_t column) const {
    if (term >= b.rows) return {};
    Matrices panel = b.Block(term, column, p_.depth, tiles_.columns);
    if (panel.column_stride != 1 && panel.columns > 1) panel = panel.Transposed();
    constexpr int64_t kLine = CacheLines::kBytes;
    const int64_t size = drivers::ElementSize(b.dtype), pitch = panel.row_stride * size;
    // How far into a line a run may start.
    const int64_t start =
        pitch % kLine == 0 ? reinterpret_cast<uintptr_t>(panel.data) % kLine : kLine - size;
    return {panel.data, panel.rows, CeilingOf(start + panel.columns * size, kLine), pitch};
  }

  const Blocking& p_;
  const Tiles& tiles_;
  float *a_room_, *panel_;
  Matrices sums_;
};

}  // namespace

void PackedGemm(const TenonCore* core, Scratch& scratch, const Tiles& tiles, const Gemm& gemm,
                const std::optional<Matrices>& bias) {
  const Blocking blocking(core, tiles, gemm, bias ? &*bias : nullptr);
  RunWorkers<BlockWorker>(core, scratch, blocking.tasks(), blocking, blocking.threads);
}

}  // namespace tenon::host
