#include "drivers/host/kernels/support/sgemm.h"

#include <atomic>

#include "drivers/common/error.h"
#include "drivers/host/runtime/parallel.h"
#include "oneapi/dnnl/dnnl.h"

namespace tenon::host {
namespace {

constexpr int64_t kMultiplyAddsPerTask = 1 << 18;

}  // namespace

bool TrySgemm(const Gemm& p, int64_t matrix) {
  const bool a_rows = p.a.RowMajor(), b_rows = p.b.RowMajor();
  const auto floats = [&](const Matrices& m) { return reinterpret_cast<float*>(m.At(matrix)); };
  return dnnl_sgemm(a_rows ? 'N' : 'T', b_rows ? 'N' : 'T', p.out.rows, p.out.columns, p.a.columns,
                    p.alpha, floats(p.a), (a_rows ? p.a : p.a.Transposed()).Pitch(), floats(p.b),
                    (b_rows ? p.b : p.b.Transposed()).Pitch(), p.beta, floats(p.out),
                    p.out.Pitch()) == dnnl_success;
}

void Sgemm(const TenonCore* core, const Gemm& p) {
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
  if (failed) throw drivers::Error(TENON_FAILED, "oneDNN's sgemm failed");
}

}  // namespace tenon::host
