// The innermost loops of a float32 matrix product, which keep one tile of the result in registers.
#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_TILES_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_TILES_H_

#include <cstdint>

#include "drivers/host/kernels/support/matrices.h"

namespace tenon::host {

// Runs of cache lines, a pitch of bytes apart.
struct CacheLines {
  static constexpr int64_t kBytes = 64;

  const char* first;
  int64_t runs, lines_per_run, pitch;
};

// out = alpha * a @ b + beta * added, for a result that is one tile wide. Strides count floats.
struct Strip {
  int64_t rows, columns, terms;
  float* out;
  int64_t out_pitch;
  // Row r of tile t starts at a[t * a_tile_stride + r * a_row_stride].
  const float* a;
  int64_t a_tile_stride, a_row_stride, a_term_stride;
  // Its rows are read to the end of their last vector.
  const float* b;
  int64_t b_pitch;
  // If not null, the first tile copies `b` here as it reads it, and the others read the copy.
  float* panel;
  // It may be `out`, and is not read where beta is 0.
  const float* added;
  int64_t added_pitch;
  float alpha, beta;
  // What the next strip needs. The last tiles ask for it line by line, between their sums, since a
  // burst of requests would stall the processor.
  CacheLines next;
};

struct Tiles {
  // For float32 matrices that are in the cache already, and so need no packing. `out` and `b` are
  // row-major, and each row of `b` may be read to the end of its last vector.
  void MultiplyInPlace(const Gemm& gemm) const;

  int64_t lanes, rows, columns;
  // Of the block of `a` that stays in the caches while the panels of `b` pass.
  int64_t block_rows, block_terms;
  void (*multiply)(const Strip&);
};

// This processor's. Null unless it has AVX2 or AVX-512.
const Tiles* NativeTiles();

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_TILES_H_
