#include <array>
#include <vector>

#include "drivers/common/tensor.h"
#include "gtest/gtest.h"

namespace tenon::drivers {
namespace {

using Offsets = std::vector<uint64_t>;

// Of each element in row-major order, in elements from the allocation's start.
Offsets OffsetsOf(const Tensor& tensor) {
  Offsets offsets;
  for (int64_t number = 0; number < tensor.count(); ++number) {
    uint64_t offset = tensor.offset / ElementSize(tensor.dtype);
    for (int64_t dim = tensor.rank() - 1, rest = number; dim >= 0; rest /= tensor.shape[dim--]) {
      offset += rest % tensor.shape[dim] * tensor.strides[dim];
    }
    offsets.push_back(offset);
  }
  return offsets;
}

// As on a device whose memory has handles and no addresses.
Tensor Opaque(TenonDtype dtype, const Dims& shape, const Dims& strides, uint64_t offset = 0) {
  return {TenonBuffer{.size = sizeof(TenonBuffer), .offset = offset}, dtype, shape, strides};
}

TEST(Dims, GrowsUpToItsCapacityAndNoFurther) {
  Dims dims = {7, 8};
  dims.pop_back();
  dims.resize(3);
  EXPECT_EQ(dims, (Dims{7, 0, 0}));
  EXPECT_NE(dims, (Dims{7, 0}));
  dims.resize(TENON_MAX_RANK, 1);
  dims.push_back(5);
  EXPECT_THROW(dims.push_back(6), Error);
  EXPECT_EQ(dims.back(), 5);
  EXPECT_THROW(Dims(TENON_MAX_RANK + 2), Error);
}

TEST(Tensor, OutlivesTheDescriptorThatWasLent) {
  std::array<float, 8> values{};
  auto* const memory = reinterpret_cast<TenonMemory*>(&values);
  TenonBuffer buffer = {sizeof(TenonBuffer), 0, memory, 4, &values[1]};
  std::array<int64_t, 2> shape = {2, 3}, strides = {3, 1};
  const TenonTensor lent = {sizeof(lent), &buffer, TENON_FLOAT32, 2, shape.data(), strides.data()};
  const Tensor tensor = &lent;
  buffer = {};
  shape = strides = {};

  const Tensor row = tensor.Selected(0, 1);
  EXPECT_EQ(OffsetsOf(row), (Offsets{4, 5, 6}));
  EXPECT_EQ(row.memory, memory);
  EXPECT_EQ(static_cast<void*>(row.data), &values[4]);
}

TEST(Tensor, RefusesARankOrDtypeThatTheAbiLacks) {
  const TenonBuffer buffer = {sizeof(TenonBuffer)};
  const Dims ones(TENON_MAX_RANK + 1, 1);
  const auto convert = [&](TenonDtype dtype, int32_t rank) {
    const TenonTensor lent = {sizeof(lent), &buffer, dtype, rank, ones.data(), ones.data()};
    return Tensor(&lent);
  };
  EXPECT_EQ(convert(TENON_INT8, 0).count(), 1);
  EXPECT_EQ(convert(TENON_INT8, TENON_MAX_RANK).rank(), TENON_MAX_RANK);
  EXPECT_THROW(convert(TENON_INT8, TENON_MAX_RANK + 1), Error);
  EXPECT_THROW(convert(TENON_INT8, -1), Error);
  EXPECT_THROW(convert(0, 1), Error);
}

TEST(Tensor, StaysAbsentInEveryView) {
  const Tensor absent = static_cast<const TenonTensor*>(nullptr);
  for (const Tensor& view :
       {absent, absent.As({2}, {1}), absent.Transposed(0, 1), absent.MovedLast(1),
        absent.Narrowed(0, 1, 2), absent.Selected(0, 1), absent.Part(1)}) {
    EXPECT_FALSE(view);
    EXPECT_EQ(view.count(), 0);
    EXPECT_TRUE(view.strides.empty());
  }
}

TEST(Tensor, ViewsNeedNoAddress) {
  const Tensor cube = Opaque(TENON_INT16, {2, 2, 2}, {100, 10, 1});
  EXPECT_EQ(OffsetsOf(cube.Transposed(0, 2)), (Offsets{0, 100, 10, 110, 1, 101, 11, 111}));
  EXPECT_EQ(OffsetsOf(cube.MovedLast(0)), (Offsets{0, 100, 1, 101, 10, 110, 11, 111}));
  EXPECT_EQ(OffsetsOf(cube.Narrowed(1, 1, 1)), (Offsets{10, 11, 110, 111}));
  EXPECT_EQ(OffsetsOf(cube.Selected(0, 1)), (Offsets{100, 101, 110, 111}));
  EXPECT_EQ(OffsetsOf(cube.Selected(2, 1).As({3}, {5})), (Offsets{1, 6, 11}));
  EXPECT_EQ(cube.Selected(0, 1).data, nullptr);
  EXPECT_TRUE(cube.Selected(0, 1).IsAligned(8));
  EXPECT_FALSE(cube.Selected(0, 1).IsAligned(16));
}

TEST(Tensor, SplitsComplexNumbersIntoParts) {
  const Tensor numbers = Opaque(TENON_COMPLEX64, {2}, {3}, 8);
  EXPECT_EQ(numbers.Part(0).dtype, TENON_FLOAT32);
  EXPECT_EQ(OffsetsOf(numbers.Part(0)), (Offsets{2, 8}));
  EXPECT_EQ(OffsetsOf(numbers.Part(1)), (Offsets{3, 9}));
  EXPECT_EQ(Opaque(TENON_COMPLEX128, {}, {}).Part(1).offset, 8);
}

TEST(Tensor, MeasuresItsLayout) {
  EXPECT_EQ(DenseStrides({2, 3, 4}), (Dims{12, 4, 1}));
  EXPECT_EQ(DenseStrides({2, 3, 4}, {0, 2, 1}), (Dims{12, 1, 3}));
  EXPECT_TRUE(Opaque(TENON_INT8, {2, 1, 3}, {3, 99, 1}).IsContiguous());
  EXPECT_FALSE(Opaque(TENON_INT8, {2, 3}, {4, 1}).IsContiguous());
  EXPECT_EQ(Opaque(TENON_INT8, {2, 3}, {4, 1}).Extent(), 7);
  EXPECT_EQ(Opaque(TENON_INT8, {5, 3}, {0, 1}).Extent(), 3);
  EXPECT_EQ(Opaque(TENON_INT8, {0, 3}, {4, 1}).Extent(), 0);
}

}  // namespace
}  // namespace tenon::drivers
