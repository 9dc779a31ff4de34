// Matrix products on the driver's own tiles, made for weights that come from main memory.
//
// A library packs a large block of `b`, while the multipliers wait for memory, and then multiplies.
// This packs a panel that is one tile wide, and multiplies all rows by it while the next panel is
// on its way to the cache. Packing also widens 16-bit inputs, so they need no other copy.
#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_PACKED_GEMM_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_PACKED_GEMM_H_

#include <optional>

#include "drivers/host/kernels/support/matrices.h"
#include "drivers/host/kernels/support/tiles.h"
#include "drivers/host/kernels/support/workers.h"
#include "tenon/driver.h"

namespace tenon::host {

// out = alpha * a @ b + beta * bias, with a bias unless beta is 0. Each input is row-major or the
// transpose of that. `out` and `bias` may have any strides, and all may have 16 bits.
void PackedGemm(const TenonCore* core, Scratch& scratch, const Tiles& tiles, const Gemm& gemm,
                const std::optional<Matrices>& bias);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_PACKED_GEMM_H_
