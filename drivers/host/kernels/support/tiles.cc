#include "drivers/host/kernels/support/tiles.h"

#include "drivers/host/kernels/support/instruction_sets.h"
#include "drivers/host/kernels/support/simd_targets.h"
#include "oneapi/dnnl/dnnl.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "drivers/host/kernels/support/tiles.cc"
// clang-format off
#include "hwy/foreach_target.h"
#include "drivers/host/kernels/support/tiles-inl.h"
// clang-format on

namespace tenon::host::HWY_NAMESPACE {
namespace {

const Tiles* TargetsTiles() {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  return &kTiles<HWY_LANES(float)>;
#else
  return nullptr;
#endif
}

}  // namespace
}  // namespace tenon::host::HWY_NAMESPACE

#if HWY_ONCE
namespace tenon::host {

HWY_EXPORT(TargetsTiles);

void Tiles::MultiplyInPlace(const Gemm& gemm) const {
  const auto floats = [](const Matrices& m) { return reinterpret_cast<float*>(m.data); };
  Strip strip = {.rows = gemm.out.rows,
                 .terms = gemm.a.columns,
                 .out_pitch = gemm.out.row_stride,
                 .a = floats(gemm.a),
                 .a_tile_stride = rows * gemm.a.row_stride,
                 .a_row_stride = gemm.a.row_stride,
                 .a_term_stride = gemm.a.column_stride,
                 .b_pitch = gemm.b.row_stride,
                 .added_pitch = gemm.out.row_stride,
                 .alpha = gemm.alpha,
                 .beta = gemm.beta};
  for (int64_t first = 0; first < gemm.out.columns; first += columns) {
    strip.columns = std::min(columns, gemm.out.columns - first);
    strip.added = strip.out = floats(gemm.out) + first;
    strip.b = floats(gemm.b) + first;
    multiply(strip);
  }
}

const Tiles* NativeTiles() {
  static const Tiles* const tiles = Includes(dnnl_get_effective_cpu_isa(), dnnl_cpu_isa_avx2)
                                        ? HWY_DYNAMIC_DISPATCH(TargetsTiles)()
                                        : nullptr;
  return tiles;
}

}  // namespace tenon::host
#endif
