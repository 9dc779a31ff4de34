#include "drivers/host/kernels/support/sgemm.h"

#include <algorithm>
#include <atomic>

#include "drivers/common/error.h"
#include "drivers/host/kernels/support/vector_math.h"
#include "drivers/host/runtime/parallel.h"
#include "oneapi/dnnl/dnnl.h"

namespace tenon::host {
namespace {

constexpr int64_t kMultiplyAddsPerTask = 1 << 18;
constexpr int64_t kPanelDepth = 256;
constexpr int64_t kPanelWidth = 1024;

int64_t CeilingOf(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

// Whether the sum walks down the columns of `operand`, [terms, width], at a pitch that collides.
bool WalksBadly(const Matrices& operand) { return operand.RowMajor() && Collides(operand.Pitch()); }

// sgemm is slower with a transposed `b`, as every Linear's forward pass has, than with a copy that
// enough rows share.
bool WorthTransposing(const Gemm& p) { return !p.b.RowMajor() && p.out.rows >= 64; }

// sgemm repacks its inputs itself only for a large result. With a very thin one, a copy costs more
// than the collisions.
bool NeedsPanels(const Gemm& p) {
  const int64_t shorter = std::min(p.out.rows, p.out.columns);
  return shorter >= 16 && shorter <= 512 && p.a.columns >= 64 && p.MultiplyAdds() >= 1 << 20 &&
         (WalksBadly(p.a.Transposed()) || WalksBadly(p.b) || WorthTransposing(p));
}

// The result, cut into at least one tile a thread.
struct Tiling {
  Tiling(const TenonCore* core, const Gemm& gemm)
      : core(core),
        gemm(gemm),
        down(CeilingOf(gemm.out.rows, kPanelWidth)),
        across(CeilingOf(gemm.out.columns, kPanelWidth)) {
    const int64_t threads = core->thread_count();
    while (tasks() % threads != 0 && tasks() < 4 * threads && std::max(height(), width()) > 64) {
      ++(height() > width() ? down : across);
    }
  }

  int64_t tasks() const { return gemm.out.batch * down * across; }
  int64_t height() const { return CeilingOf(gemm.out.rows, 16 * down) * 16; }
  int64_t width() const { return CeilingOf(gemm.out.columns, 16 * across) * 16; }

  const TenonCore* core;
  const Gemm& gemm;
  int64_t down, across;
  mutable std::atomic<bool> failed = false;
};

// Multiplies one tile, from padded copies of the inputs that need them.
class PanelWorker {
 public:
  PanelWorker(Workspace& space, const Tiling& tiling)
      : t_(tiling),
        a_room_(space.Take(kPanelDepth, t_.height())),
        b_room_(space.Take(kPanelDepth, t_.width())) {}

  void Run(int64_t task) const {
    const Gemm& p = t_.gemm;
    const int64_t matrix = task / t_.across / t_.down;
    const int64_t row = task / t_.across % t_.down * t_.height();
    const int64_t column = task % t_.across * t_.width();
    if (row >= p.out.rows || column >= p.out.columns) return;
    const Matrices out = One(p.out, matrix).Block(row, column, t_.height(), t_.width());
    for (int64_t term = 0; term < p.a.columns; term += kPanelDepth) {
      const Matrices a = One(p.a, matrix).Transposed().Block(term, row, kPanelDepth, out.rows);
      const Matrices b = One(p.b, matrix).Block(term, column, kPanelDepth, out.columns);
      const Matrices b_panel = WorthTransposing(p) ? ByRows(b) : Panel(b, b_room_);
      if (!TrySgemm(
              {out, Panel(a, a_room_).Transposed(), b_panel, p.alpha, term == 0 ? p.beta : 1})) {
        t_.failed = true;
      }
    }
  }

 private:
  static Matrices One(Matrices batch, int64_t matrix) {
    batch.data = batch.At(matrix);
    batch.batch = 1;
    return batch;
  }

  Matrices Panel(const Matrices& part, const Matrices& room) const {
    if (!WalksBadly(part)) return part;
    const Matrices copy = room.Block(0, 0, part.rows, part.columns);
    CopyMatrices(t_.core, copy, part);
    return copy;
  }

  Matrices ByRows(const Matrices& b) const {
    Simd().transpose(Row(b_room_), b_room_.row_stride, Row(b), b.column_stride, b.columns, b.rows);
    return b_room_.Block(0, 0, b.rows, b.columns);
  }

  const Tiling& t_;
  Matrices a_room_, b_room_;
};

bool ByPanels(const TenonCore* core, Scratch& scratch, const Gemm& gemm) {
  const Tiling tiling(core, gemm);
  RunWorkers<PanelWorker>(core, scratch, tiling.tasks(), tiling);
  return !tiling.failed;
}

bool Directly(const TenonCore* core, const Gemm& p) {
  std::atomic<bool> failed = false;
  const auto multiply = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (!TrySgemm(p, i)) failed = true;
    }
  };
  // Threads share out the batch if that keeps them about equally busy, and otherwise each matrix.
  const int64_t threads = core->thread_count();
  if (threads > 1 && (p.out.batch % threads == 0 || p.out.batch >= 4 * threads)) {
    ParallelFor(core, p.out.batch, 1 + kMultiplyAddsPerTask / p.MultiplyAdds(), multiply);
  } else {
    multiply(0, p.out.batch);
  }
  return !failed;
}

}  // namespace

bool TrySgemm(const Gemm& p, int64_t matrix) {
  const bool a_rows = p.a.RowMajor(), b_rows = p.b.RowMajor();
  const auto floats = [&](const Matrices& m) { return reinterpret_cast<float*>(m.At(matrix)); };
  return dnnl_sgemm(a_rows ? 'N' : 'T', b_rows ? 'N' : 'T', p.out.rows, p.out.columns, p.a.columns,
                    p.alpha, floats(p.a), (a_rows ? p.a : p.a.Transposed()).Pitch(), floats(p.b),
                    (b_rows ? p.b : p.b.Transposed()).Pitch(), p.beta, floats(p.out),
                    p.out.Pitch()) == dnnl_success;
}

void Sgemm(const TenonCore* core, Scratch& scratch, const Gemm& gemm) {
  if (!(NeedsPanels(gemm) ? ByPanels(core, scratch, gemm) : Directly(core, gemm))) {
    throw drivers::Error(TENON_FAILED, "oneDNN's sgemm failed");
  }
}

}  // namespace tenon::host
