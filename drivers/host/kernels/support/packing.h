// Copies a block of a product's input to float32, in the order in which the tiles read it. The
// block is of float32 or 16 bits, and is row-major or the transpose of that. Only for a processor
// that has tiles.
#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_PACKING_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_PACKING_H_

#include <cstdint>

#include "drivers/host/kernels/support/matrices.h"

namespace tenon::host {

// PackColumns may write this many floats past the end of each tile.
inline constexpr int64_t kPackingOverrun = 8;

// to[row * pitch + column]. Columns up to the next multiple of `lanes`, itself one of 8, become 0.
void PackPanel(float* to, int64_t pitch, int64_t lanes, const Matrices& from);

// For a block with dense columns, and tiles of at most 8 rows:
// to[row / tile_rows * tile_stride + column * tile_rows + row % tile_rows].
void PackColumns(float* to, int64_t tile_rows, int64_t tile_stride, const Matrices& from);

// As CopyMatrices, for one matrix, and quick at transposing. At least one side is float32.
void CopyBlock(const TenonCore* core, const Matrices& to, const Matrices& from);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_PACKING_H_
