// The scaled_matmul kernel.
#include <array>
#include <cmath>

#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

// Of a factor: how many of its rows or columns, and of its terms, share a scale. 0 is all.
struct Block {
  int64_t lines, terms;
};
constexpr Block kWhole = {0, 0}, kLine = {1, 0}, kPiece = {1, 128}, kSquare = {128, 128};

struct Factor {
  Real at(int64_t row, int64_t column) const {
    return matrix->real(row * matrix->sizes[1] + column) *
           values->real(row / scales.block_rows * values->sizes[1] + column / scales.block_columns);
  }

  const Tensor *matrix, *values;
  TenonScales scales;
};

Factor NewFactor(TestCase& test, bool first, int64_t lines, int64_t terms, Block block) {
  Shape shape = {lines, terms};
  Shape sizes = {block.lines == 0 ? lines : std::min(block.lines, lines),
                 block.terms == 0 ? terms : std::min(block.terms, terms)};
  if (!first) std::swap(shape[0], shape[1]), std::swap(sizes[0], sizes[1]);
  test.Note("blocks of ", sizes[0], " by ", sizes[1]);
  const TenonDtype dtype = test.OneIn(3) ? TENON_FLOAT8_E5M2 : TENON_FLOAT8_E4M3;
  const Tensor* matrix = test.In(first ? "a" : "b", shape, dtype, test.Integers(-3, 3));
  const Tensor* values = test.In(first ? "a_scales" : "b_scales",
                                 {(shape[0] - 1) / sizes[0] + 1, (shape[1] - 1) / sizes[1] + 1},
                                 TENON_FLOAT32, [&](int64_t) { return test.Between(1, 7) / 4.0L; });
  return {matrix, values, {sizeof(TenonScales), values, sizes[0], sizes[1]}};
}

// Every sum is exact in float32, and before its scales in the 14 bits that a GPU may keep. So a
// result must be the true one rounded once.
void ScaledMatmul(TestCase& test, std::array<int64_t, 3> sizes, std::array<Block, 2> blocks) {
  NeedMinor(test, 1);
  const int64_t m = sizes[0], n = sizes[1], k = sizes[2];
  const Factor a = NewFactor(test, true, m, k, blocks[0]);
  const Factor b = NewFactor(test, false, n, k, blocks[1]);
  const TenonDtype dtype = test.Between(TENON_FLOAT16, TENON_FLOAT32);
  const TenonDtype added = test.OneIn(3) ? test.Between(TENON_FLOAT16, TENON_FLOAT32) : dtype;
  const Tensor* bias =
      test.OneIn(2) ? test.In("bias", {n}, added, test.Integers(-99, 99)) : nullptr;
  const Tensor* out = test.Out("out", {m, n}, dtype);
  const int32_t fast = test.OneIn(3);
  test.Note("fast_accumulation ", fast);
  if (!test.Run(&TenonKernels::scaled_matmul,
                {0, out, a.matrix, b.matrix, &a.scales, &b.scales, bias, fast})) {
    return;
  }
  test.Expect(out, [&](int64_t i) {
    Real sum = bias != nullptr ? bias->real(i % n) : 0;
    for (int64_t j = 0; j < k; ++j) sum += a.at(i / n, j) * b.at(j, i % n);
    return sum;
  });
}

void AnyBlocks(TestCase& test) {
  const auto size = [&] { return test.Pick({1, 2, 9, 16, 32, 33}); };
  const auto block = [&] {
    return test.Pick<Block>({kWhole, kWhole, kLine, kLine, {2, 0}, {3, 5}});
  };
  ScaledMatmul(test, {size(), size(), size()}, {block(), block()});
}

// The sizes and the pairs of scales that tuned libraries take.
void UsualBlocks(TestCase& test) {
  constexpr std::array<Block, 2> kPairs[] = {
      {kWhole, kWhole}, {kLine, kLine}, {kPiece, kSquare}, {kSquare, kPiece}, {kPiece, kPiece}};
  constexpr std::array<int64_t, 3> kSizes[] = {
      {4, 144, 272}, {132, 16, 512}, {3, 32, 128}, {132, 144, 144}};
  ScaledMatmul(test, kSizes[test.number % std::size(kSizes)],
               kPairs[test.number % std::size(kPairs)]);
}

}  // namespace

Checks ScaledMatmulChecks() {
  return {KernelCheck("kernel.scaled_matmul.small", 200, AnyBlocks),
          KernelCheck("kernel.scaled_matmul.usual", 40, UsualBlocks)};
}

}  // namespace tenon::conformance
