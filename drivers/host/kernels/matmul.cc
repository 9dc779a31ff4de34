// There are three ways to multiply. The driver's own tiles serve most products on x86, whose
// weights come from main memory. oneDNN's sgemm serves very thin and very large ones, and older
// processors. Its matmul primitive serves 16-bit instructions, batches of many small matrices, and
// other architectures.
//
// An operand that the chosen way cannot take as it lies is first copied to scratch memory.
#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "drivers/common/dtypes.h"
#include "drivers/common/error.h"
#include "drivers/host/kernels/kernels.h"
#include "drivers/host/kernels/support/instruction_sets.h"
#include "drivers/host/kernels/support/matmul_primitives.h"
#include "drivers/host/kernels/support/matrices.h"
#include "drivers/host/kernels/support/packed_gemm.h"
#include "drivers/host/kernels/support/sgemm.h"
#include "drivers/host/runtime/context.h"
#include "drivers/host/runtime/stream.h"
#include "oneapi/dnnl/dnnl.h"

namespace tenon::host {
namespace {

// Multiply-adds below which a call to sgemm costs about as much as its arithmetic.
constexpr int64_t kSmallGemm = 16 * 16 * 16;
constexpr int64_t kManyMatrices = 64;
constexpr int64_t kPanelElements = 1 << 20;
constexpr int64_t kUntiled = INT64_MAX;

bool PrefersPrimitive(const Gemm& gemm) {
  return !kHasFastSgemm || (gemm.out.batch >= kManyMatrices && gemm.MultiplyAdds() <= kSmallGemm);
}

// sgemm streams a thin product's long input without packing it. With many rows and columns it hides
// the cost of packing as well as the tiles do, but cannot widen as it packs.
bool PrefersSgemm(const Gemm& p) {
  const int64_t side = std::min(p.out.rows, p.out.columns);
  if (std::min(side, p.a.columns) < 16) return p.MultiplyAdds() > kSmallGemm;
  return side > 512 && p.a.RowMajor() && p.a.dtype == TENON_FLOAT32;
}

class Multiplication {
 public:
  Multiplication(const TenonCore* core, const TenonLaunch* launch, const TenonMatmul& call)
      : core_(core),
        launch_(launch),
        given_{Matrices::Of(call.out), Matrices::Of(call.a), Matrices::Of(call.b),
               static_cast<float>(call.alpha), call.bias ? static_cast<float>(call.beta) : 0} {
    if (given_.beta != 0) bias_ = Matrices::Of(call.bias);
    if (!given_.out.RowMajor() && given_.out.Transposed().RowMajor()) {
      given_ = {given_.out.Transposed(), given_.b.Transposed(), given_.a.Transposed(), given_.alpha,
                given_.beta};
      if (bias_) bias_ = bias_->Transposed();
    }
  }

  // False, with `out` untouched, if oneDNN has no fast primitive for it.
  bool ByPrimitive(MatmulPrimitives& primitives, TenonDtype dtype) {
    const auto usable = [&](const Matrices& m) {
      return m.dtype == dtype && (m.Contiguous() || m.Transposed().Contiguous());
    };
    // The primitive broadcasts one input, not both.
    if (given_.a.batch < given_.out.batch && given_.b.batch < given_.out.batch) return false;
    const Gemm gemm = Arrange(given_, dtype, usable, given_.out.Contiguous(), Spacing::kDense);
    const auto primitive = primitives.Find(gemm, core_->thread_count());
    if (!primitive) return false;
    TenonBuffer scratch{sizeof(TenonBuffer)};
    if (const uint64_t bytes = MatmulPrimitives::ScratchBytes(*primitive); bytes != 0) {
      drivers::CheckCore(core_->scratch(launch_, bytes, &scratch));
    }
    Run(gemm, kUntiled,
        [&](const Gemm& whole) { MatmulPrimitives::Run(*primitive, whole, scratch.address); });
    return true;
  }

  void BySgemm() {
    const auto usable = [](const Matrices& m) {
      return m.dtype == TENON_FLOAT32 && (m.RowMajor() || m.Transposed().RowMajor());
    };
    const int64_t side = drivers::IsHalf(given_.a.dtype) ? TileSide() : kUntiled;
    const Gemm first = Tile(0, 0, side);
    Run(Arrange(first, TENON_FLOAT32, usable, given_.out.RowMajor(), Spacing::kPadded), side,
        [&](const Gemm& gemm) { Sgemm(core_, gemm); });
  }

  void ByTiles(const Tiles& tiles) const {
    const auto usable = [](const Matrices& m) { return m.RowMajor() || m.Transposed().RowMajor(); };
    Gemm gemm = given_;
    for (Matrices* input : {&gemm.a, &gemm.b}) {
      if (usable(*input)) continue;
      const Matrices copy = ScratchLike(core_, launch_, *input, input->dtype, Spacing::kPadded);
      CopyMatrices(core_, copy, *input);
      *input = copy;
    }
    Scratch scratch(core_, launch_);
    PackedGemm(core_, scratch, tiles, gemm, bias_);
  }

  const Gemm& given() const { return given_; }

 private:
  // Widening by tiles bounds the scratch memory, and finds each panel still in the cache.
  int64_t TileSide() const {
    const int64_t side = std::clamp<int64_t>(kPanelElements / given_.a.columns, 512, 2048);
    return side * std::lround(std::sqrt(core_->thread_count()));
  }

  // The part of the product that makes one square of the result.
  Gemm Tile(int64_t row, int64_t column, int64_t side) const {
    return {given_.out.Block(row, column, side, side), given_.a.Block(row, 0, side, kUntiled),
            given_.b.Block(0, column, kUntiled, side), given_.alpha, given_.beta};
  }

  // `gemm` with inputs of `dtype` and a float32 result, in scratch memory where need be.
  template <typename Usable>
  Gemm Arrange(Gemm gemm, TenonDtype dtype, Usable usable, bool out_is_usable,
               Spacing spacing) const {
    for (Matrices* input : {&gemm.a, &gemm.b}) {
      if (usable(*input)) continue;
      // Keeping the orientation makes the copy a run of vectors.
      *input = input->row_stride == 1 && input->column_stride != 1
                   ? ScratchLike(core_, launch_, input->Transposed(), dtype, spacing).Transposed()
                   : ScratchLike(core_, launch_, *input, dtype, spacing);
    }
    if (!out_is_usable || gemm.out.dtype != TENON_FLOAT32) {
      gemm.out = ScratchLike(core_, launch_, gemm.out, TENON_FLOAT32, spacing);
    }
    return gemm;
  }

  // Multiplies tile by tile. Each uses the scratch memory that was `arranged` for the first.
  template <typename Multiply>
  void Run(const Gemm& arranged, int64_t side, Multiply multiply) const {
    const auto place = [&](Matrices Gemm::* operand, const Gemm& tile) {
      const Matrices &room = arranged.*operand, &block = tile.*operand;
      const bool in_place = room.data == (given_.*operand).data;
      return in_place ? block : room.Block(0, 0, block.rows, block.columns);
    };
    const auto copy = [this](const Matrices& to, const Matrices& from) {
      if (to.data != from.data) CopyMatrices(core_, to, from);
    };
    for (int64_t column = 0; column < given_.out.columns; column += side) {
      for (int64_t row = 0; row < given_.out.rows; row += side) {
        const Gemm tile = Tile(row, column, side);
        const Gemm gemm = {place(&Gemm::out, tile), place(&Gemm::a, tile), place(&Gemm::b, tile),
                           tile.alpha, tile.beta};
        if (column == 0 || given_.out.rows > side) copy(gemm.a, tile.a);
        if (row == 0) copy(gemm.b, tile.b);
        if (bias_) copy(gemm.out, bias_->Block(row, column, side, side));
        multiply(gemm);
        copy(tile.out, gemm.out);
      }
    }
  }

  const TenonCore* core_;
  const TenonLaunch* launch_;
  Gemm given_;
  std::optional<Matrices> bias_;
};

}  // namespace

TenonStatus Matmul(TenonContext* context, const TenonLaunch* launch, const TenonMatmul* call) {
  const TenonCore* core = context->core;
  MatmulPrimitives& primitives = *context->primitives;
  const TenonDtype dtype = call->a->dtype;
  if (dtype != TENON_FLOAT32 && !drivers::IsHalf(dtype)) return TENON_DECLINED;
  launch->stream->Drain(core);
  Multiplication multiplication(core, launch, *call);
  if (drivers::IsHalf(dtype) && MultipliesIn16Bits(dnnl_get_effective_cpu_isa(), dtype) &&
      multiplication.ByPrimitive(primitives, dtype)) {
    return TENON_OK;
  }
  const Gemm& gemm = multiplication.given();
  if (PrefersPrimitive(gemm) && multiplication.ByPrimitive(primitives, TENON_FLOAT32)) {
    return TENON_OK;
  }
  const Tiles* tiles = NativeTiles();
  tiles != nullptr && !PrefersSgemm(gemm) ? multiplication.ByTiles(*tiles)
                                          : multiplication.BySgemm();
  return TENON_OK;
}

}  // namespace tenon::host
