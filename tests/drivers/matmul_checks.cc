// The matmul kernel against a triple loop. The values are small integers, so every sum is exact in
// float32 and a result must be the true one rounded once, bit for bit.
#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <thread>

#include "drivers/common/dtypes.h"
#include "tests/drivers/fake_core.h"

namespace tenon::testing {
namespace {

using Shape = std::array<int64_t, 3>;

struct Operand {
  int64_t Index(int64_t i, int64_t j, int64_t k) const {
    return i * strides[0] + j * strides[1] + k * strides[2];
  }
  const TenonTensor* Upload(Driver& driver, const TenonLaunch& launch, TenonDtype dtype) {
    buffer = driver.Upload(launch, Encode(values, dtype));
    tensor = {sizeof(TenonTensor), &buffer, dtype, 3, shape.data(), strides.data()};
    return &tensor;
  }

  Shape shape, strides;
  std::vector<double> values;
  TenonBuffer buffer;
  TenonTensor tensor;
};

class RandomProducts {
 public:
  RandomProducts(Driver& driver, int seed)
      : driver_(driver), launch_(driver.NewLaunch()), random_(seed) {}

  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  void Check(int64_t batch, int64_t m, int64_t n, int64_t k, TenonDtype dtype = 0) {
    if (dtype == 0) dtype = Pick({TENON_FLOAT32, TENON_FLOAT32, TENON_BFLOAT16, TENON_FLOAT16});
    const TenonDtype out_dtype = Pick<TenonDtype>({dtype, dtype, TENON_FLOAT32});
    Operand a = Make({batch, m, k}, true), b = Make({batch, k, n}, true);
    Operand out = Make({batch, m, n}, false), separate = Make({batch, m, n}, true);
    Operand* bias = Pick<Operand*>({nullptr, &separate, &out});
    const double alpha = Pick({1.0, 1.0, -0.5, 0.0}), beta = Pick({1.0, 0.0, 2.0});
    if (bias != &out || beta == 0) std::ranges::fill(out.values, NAN);
    if (beta == 0) std::ranges::fill(separate.values, NAN);

    std::vector<double> expected = out.values;
    for (int64_t at = 0; at < batch * m * n; ++at) {
      const int64_t i = at / (m * n), row = at / n % m, column = at % n;
      double sum = 0;
      for (int64_t j = 0; j < k; ++j) {
        sum += a.values[a.Index(i, row, j)] * b.values[b.Index(i, j, column)];
      }
      const double added = bias && beta != 0 ? beta * bias->values[bias->Index(i, row, column)] : 0;
      expected[out.Index(i, row, column)] = alpha * sum + added;
    }
    expected = Decode(Encode(expected, out_dtype), out_dtype);

    separate.Upload(driver_, launch_, out_dtype);
    const TenonMatmul call{sizeof(TenonMatmul),
                           out.Upload(driver_, launch_, out_dtype),
                           a.Upload(driver_, launch_, dtype),
                           b.Upload(driver_, launch_, dtype),
                           bias ? &bias->tensor : nullptr,
                           alpha,
                           beta};
    ASSERT_TRUE(Ok(driver_.kernels->matmul(driver_.context, &launch_, &call)));
    const size_t bytes = expected.size() * drivers::ElementSize(out_dtype);
    const auto found = Decode(driver_.Download<char>(launch_, out.buffer, bytes), out_dtype);
    for (size_t i = 0; i < found.size(); ++i) {
      using ::testing::PrintToString;
      ASSERT_TRUE(found[i] == expected[i] || (std::isnan(found[i]) && std::isnan(expected[i])))
          << found[i] << " for " << expected[i] << " at " << i << ": dtype " << dtype << " to "
          << out_dtype << ", " << PrintToString(a.shape) << PrintToString(a.strides) << " @ "
          << PrintToString(b.shape) << PrintToString(b.strides) << " into "
          << PrintToString(out.strides) << ", alpha " << alpha << ", beta " << beta;
    }
  }

 private:
  // Dimensions in any order, with gaps, and for inputs broadcast or overlapping.
  Operand Make(const Shape& shape, bool is_input) {
    Operand operand{shape};
    auto order = Pick<Shape>({{2, 1, 0}, {1, 2, 0}});
    if (random_() % 4 == 0) std::ranges::shuffle(order, random_);
    int64_t stride = random_() % 8 == 0 ? 2 : 1, last = 0;
    for (const int64_t dim : order) {
      const bool repeats = is_input && random_() % (dim == 0 ? 4 : 12) == 0;
      operand.strides[dim] = repeats ? Pick({0, 0, 1}) : stride;
      if (!repeats) stride = stride * shape[dim] + Pick({0, 0, 0, 3});
      last += operand.strides[dim] * (shape[dim] - 1);
    }
    operand.values.resize(last + 1);
    for (double& value : operand.values) value = static_cast<int>(random_() % 31) - 15;
    return operand;
  }

  Driver& driver_;
  TenonLaunch launch_;
  std::mt19937 random_;
};

class Matmul : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!driver_.kernels || !driver_.kernels->matmul) GTEST_SKIP() << "the driver has no matmul";
  }

  Driver driver_;
};

TEST_F(Matmul, IsExactForAnyLayoutDtypeAndBias) {
  RandomProducts products(driver_, 1);
  const auto size = [&] { return products.Pick({1, 1, 2, 7, 16, 33}); };
  for (int round = 0; round < 1000 && !HasFailure(); ++round) {
    const int batch = products.Pick({1, 1, 2, 3}), m = size(), n = size(), k = size();
    products.Check(batch, m, n, k);
  }
}

TEST_F(Matmul, IsExactForLargeMatrices) {
  RandomProducts products(driver_, 2);
  for (int round = 0; round < 6 && !HasFailure(); ++round) {
    products.Check(2, 70, 45, 530);
    products.Check(1, 300, 470, 3);
    products.Check(1, 1, 300, 700);
    products.Check(1, 700, 1, 300);
  }
}

TEST_F(Matmul, IsExactForLongSixteenBitMatrices) {
  RandomProducts products(driver_, 5);
  for (int round = 0; round < 8 && !HasFailure(); ++round) {
    products.Check(1 + round % 2, 4100, 3, 5, TENON_FLOAT16);
    products.Check(1 + round % 2, 3, 4097, 5, TENON_BFLOAT16);
  }
  products.Check(1, 2049, 2050, 1, TENON_BFLOAT16);
}

TEST_F(Matmul, IsExactForManySmallMatricesFromTwoThreads) {
  const auto run = [&](int seed) {
    RandomProducts products(driver_, seed);
    const auto size = [&] { return products.Pick({1, 2, 5, 9}); };
    for (int round = 0; round < 250 && !HasFailure(); ++round) {
      const int m = size(), n = size(), k = size();
      products.Check(65, m, n, k);
    }
  };
  const std::jthread first(run, 3), second(run, 4);
}

}  // namespace
}  // namespace tenon::testing
