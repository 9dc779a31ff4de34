// What the operator tests cannot see of the sim driver's kernels. tests/ops has their numerics.
#include <algorithm>
#include <cmath>
#include <deque>
#include <numbers>

#include "drivers/common/dtypes.h"
#include "drivers/common/philox.h"
#include "tests/drivers/helpers.h"

namespace tenon::testing {
namespace {

using Block = std::array<uint32_t, 4>;
using Values = std::vector<double>;

// Vectors on one stream of a started driver.
class Bench {
 public:
  const TenonTensor* Vector(const Values& values, TenonDtype dtype) {
    Held& held = held_.emplace_back(driver.Upload(launch, Encode(values, dtype)), values.size());
    held.tensor = {sizeof(TenonTensor), &held.buffer, dtype, 1, &held.length, &kStride};
    return &held.tensor;
  }
  Values Read(const TenonTensor* tensor) {
    const size_t bytes = tensor->shape[0] * drivers::ElementSize(tensor->dtype);
    return Decode(driver.Download<char>(launch, *tensor->data, bytes), tensor->dtype);
  }
  Values Draw(TenonRandom random, TenonDtype dtype, int count) {
    random.size = sizeof(random);
    random.out = Vector(Values(count), dtype);
    EXPECT_TRUE(Ok(driver.kernels->random(driver.context, &launch, &random)));
    return Read(random.out);
  }

  Driver driver;
  TenonLaunch launch = driver.NewLaunch();

 private:
  static constexpr int64_t kStride = 1;
  struct Held {
    TenonBuffer buffer;
    int64_t length;
    TenonTensor tensor;
  };
  std::deque<Held> held_;
};

// The known answers that Philox's authors publish with Random123.
TEST(SimRandom, PhiloxGivesItsKnownAnswers) {
  EXPECT_EQ(drivers::Philox({0, 0, 0, 0}, {0, 0}),
            (Block{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(drivers::Philox({~0U, ~0U, ~0U, ~0U}, {~0U, ~0U}),
            (Block{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(
      drivers::Philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, {0xa4093822, 0x299f31d0}),
      (Block{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST(SimRandom, ElementsUseTheCountersThatTheHeaderGives) {
  constexpr uint64_t kSeed = 0x1'0000'0002, kOffset = 4 * 0x3'ffff'ffff;
  Bench bench;
  const auto draw = [&](int distribution, TenonDtype dtype, double a, double b) {
    return bench.Draw(
        {.distribution = distribution, .a = a, .b = b, .seed = kSeed, .offset = kOffset}, dtype, 8);
  };
  const Values singles = draw(TENON_UNIFORM, TENON_FLOAT32, 0, 1),
               doubles = draw(TENON_UNIFORM, TENON_FLOAT64, 0, 1);
  const Values normals = draw(TENON_NORMAL, TENON_FLOAT32, 3, 2),
               coins = draw(TENON_BERNOULLI, TENON_BOOL, 0.5, 0);
  for (int i = 0; i < 8; ++i) {
    const auto word = [&](uint32_t k) -> uint64_t {
      return drivers::Philox(i < 4 ? Block{~0U, 3, k, 0} : Block{0, 4, k, 0}, {2, 1})[i % 4];
    };
    const double u0 = std::ldexp(word(0) >> 8, -24), u1 = std::ldexp(word(1) >> 8, -24);
    EXPECT_EQ(singles[i], u0);
    EXPECT_EQ(doubles[i], std::ldexp((word(0) << 32 | word(2)) >> 11, -53));
    EXPECT_NEAR(normals[i],
                3 + 2 * std::sqrt(-2 * std::log(1 - u0)) * std::cos(2 * std::numbers::pi * u1),
                1e-5);
    EXPECT_EQ(coins[i], word(0) < 1U << 31);
  }
}

TEST(SimRandom, UniformNeverRoundsToItsUpperBound) {
  const Values values =
      Bench().Draw({.distribution = TENON_UNIFORM, .a = 1, .b = 2}, TENON_BFLOAT16, 5000);
  EXPECT_EQ(std::ranges::min(values), 1);
  EXPECT_EQ(std::ranges::max(values), 2 - 1.0 / 128);
}

TEST(SimKernels, CastRoundsToNearestEven) {
  Values values = {0, -0.0, 1e-7, 65520, 3.4e38, INFINITY};
  for (int i = 0; i < 5000; ++i) values.push_back(1 + i / 4096.0);
  Bench bench;
  for (const TenonDtype dtype : {TENON_FLOAT16, TENON_BFLOAT16}) {
    const TenonCast cast = {sizeof(cast), bench.Vector(Values(values.size()), dtype),
                            bench.Vector(values, TENON_FLOAT32)};
    ASSERT_TRUE(Ok(bench.driver.kernels->cast(bench.driver.context, &bench.launch, &cast)));
    EXPECT_EQ(bench.Read(cast.out), Decode(Encode(values, dtype), dtype));
  }
}

TEST(SimKernels, ABadIndexFailsLateAndTouchesNothing) {
  Bench bench;
  bench.launch.label = "scatter";
  for (const double bad : {3, -1}) {
    const TenonIndex args = {sizeof(args), bench.Vector({1, 2, 3}, TENON_INT32),
                             bench.Vector({bad}, TENON_INT64), bench.Vector({9}, TENON_INT32)};
    ASSERT_TRUE(Ok(bench.driver.kernels->scatter(bench.driver.context, &bench.launch, &args)));
    EXPECT_TRUE(Fails(bench.driver.Wait(bench.launch), TENON_BAD_INDEX, {"scatter", "size 3"}));
    EXPECT_EQ(bench.Read(args.table), (Values{1, 2, 3}));
  }
}

TEST(SimKernels, RefuseTensorsThatBreakTheAbi) {
  Bench bench;
  const auto cast = [&](const TenonTensor* out, const TenonTensor* in) {
    const TenonCast args = {sizeof(args), out, in};
    return bench.driver.kernels->cast(bench.driver.context, &bench.launch, &args);
  };
  const TenonTensor* pair = bench.Vector({1, 2}, TENON_INT32);
  EXPECT_TRUE(Fails(cast(pair, bench.Vector({1}, TENON_INT32)), TENON_INVALID, {"shape"}));
  for (const auto& [stride, complaint] : {std::pair{int64_t{0}, "overlaps"}, {2, "overrun"}}) {
    TenonTensor out = *pair;
    out.strides = &stride;
    EXPECT_TRUE(Fails(cast(&out, pair), TENON_INVALID, {complaint}));
  }
}

TEST(SimFaults, FailTheChosenKernelAndNoOther) {
  const ScopedSetting fault("TENON_SIM_FAULT", "kernel:2");
  Bench bench;
  bench.launch.label = "aten::fill_";
  const TenonTensor* out = bench.Vector({0}, TENON_INT64);
  for (const int value : {1, 2, 3}) {
    const TenonScalar start = {sizeof(start), TENON_INT64, value, static_cast<double>(value)};
    const TenonFill fill = {sizeof(fill), out, &start};
    ASSERT_TRUE(Ok(bench.driver.kernels->fill(bench.driver.context, &bench.launch, &fill)));
    if (value == 2) {
      EXPECT_TRUE(Fails(bench.driver.Wait(bench.launch), TENON_FAILED,
                        {"aten::fill_", "injected kernel fault"}));
    }
    EXPECT_EQ(bench.Read(out)[0], value == 2 ? 1 : value);
  }
}

}  // namespace
}  // namespace tenon::testing
