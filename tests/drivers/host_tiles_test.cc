// The packed product, on the tiles of this processor and on those of AVX-512. The compiler builds
// the latter from narrower vectors.
#include <optional>
#include <random>
#include <vector>

#include "drivers/host/kernels/support/packed_gemm.h"
#include "drivers/host/kernels/support/tiles-inl.h"
#include "tests/drivers/helpers.h"

namespace tenon::host {
namespace {

using testing::Decode, testing::Encode;

// Small integers, whose sums are exact. It has no slack, so that ASan sees any overrun.
struct Operand {
  Operand(std::mt19937& random, TenonDtype dtype, int64_t rows, int64_t columns) {
    const bool by_columns = random() % 2 == 0;
    const int64_t length = by_columns ? rows : columns, runs = by_columns ? columns : rows;
    const int64_t pitch = random() % 4 == 0 ? CeilingOf(length, 512) * 512 : length + random() % 2;
    values.resize((runs - 1) * pitch + length);
    for (double& value : values) value = static_cast<double>(random() % 7) - 3;
    bytes = Encode(values, dtype);
    view = {bytes.data(), dtype, 1, runs, length, 0, pitch, 1};
    if (by_columns) view = view.Transposed();
  }

  double& At(int64_t row, int64_t column) {
    return values[row * view.row_stride + column * view.column_stride];
  }

  std::vector<double> values;
  std::vector<char> bytes;
  Matrices view;
};

void ExpectExactProducts(const Tiles& tiles) {
  static std::vector<char> memory;
  TenonCore core = *testing::FakeCore();
  core.scratch = [](const TenonLaunch*, uint64_t bytes, TenonBuffer* out) -> TenonStatus {
    memory = std::vector<char>(bytes, -1);  // NaN
    out->address = memory.data();
    return TENON_OK;
  };
  std::mt19937 random(tiles.lanes);
  for (int round = 0; round < 400; ++round) {
    // Now and then, one dimension takes several blocks.
    const auto size = [&](int turn, int64_t small, int64_t large) -> int64_t {
      return 1 + random() % small + (round % 16 == turn ? large : 0);
    };
    const int64_t m = size(0, 20, 2 * tiles.block_rows), n = size(1, 110, 1024);
    const int64_t k = size(2, 40, tiles.block_terms);
    const TenonDtype dtype = TENON_FLOAT16 + random() % 3;
    const TenonDtype out_dtype = random() % 2 == 0 ? dtype : TENON_FLOAT32;
    const float alpha = random() % 2 == 0 ? 1 : -0.5, beta = random() % 3;
    Operand a(random, dtype, m, k), b(random, dtype, k, n), out(random, out_dtype, m, n);
    Operand separate(random, out_dtype, m, n);
    Operand& bias = random() % 2 == 0 ? out : separate;
    Scratch scratch(&core, nullptr);
    PackedGemm(&core, scratch, tiles, {out.view, a.view, b.view, alpha, beta},
               beta == 0 ? std::nullopt : std::optional(bias.view));
    for (int64_t i = 0; i < m * n; ++i) {
      double sum = 0;
      for (int64_t term = 0; term < k; ++term) sum += a.At(i / n, term) * b.At(term, i % n);
      out.At(i / n, i % n) = alpha * sum + beta * bias.At(i / n, i % n);
    }
    // The gaps between the rows count too.
    ASSERT_EQ(Decode(out.bytes, out_dtype), Decode(Encode(out.values, out_dtype), out_dtype))
        << "round " << round << ": " << m << " by " << n << ", with " << k << " terms";
  }
}

class HostTiles : public ::testing::Test {
  void SetUp() override {
    if (NativeTiles() == nullptr) GTEST_SKIP() << "packing needs AVX2";
  }
};

TEST_F(HostTiles, ThisProcessorsAreExactInEveryLayout) { ExpectExactProducts(*NativeTiles()); }

TEST_F(HostTiles, ThoseOfAvx512AreExactInEveryLayout) {
  ExpectExactProducts(HWY_NAMESPACE::kTiles<16>);
}

}  // namespace
}  // namespace tenon::host
