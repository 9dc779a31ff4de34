#include "drivers/host/kernels/support/matrices.h"

#include <algorithm>
#include <cstring>

#include "drivers/common/error.h"
#include "drivers/host/kernels/support/convert.h"
#include "drivers/host/runtime/parallel.h"

namespace tenon::host {
namespace {

using drivers::ElementSize;

constexpr int64_t kElementsPerTask = 1 << 16;

void CopyStrided(char* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t count,
                 TenonDtype dtype) {
  const auto copy = [&](auto element) {
    constexpr int64_t kSize = sizeof(element);
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride * kSize, from + i * from_stride * kSize, kSize);
    }
  };
  dtype == TENON_FLOAT32 ? copy(uint32_t{}) : copy(uint16_t{});
}

void CopyRow(const Matrices& to, const Matrices& from, int64_t matrix, int64_t row) {
  if (to.column_stride == 1 && from.column_stride == 1) {
    return Convert(to.At(matrix, row), to.dtype, from.At(matrix, row), from.dtype, to.columns);
  }
  constexpr int64_t kRun = 256;
  alignas(64) char gathered[kRun * sizeof(float)];
  alignas(64) char converted[kRun * sizeof(float)];
  for (int64_t column = 0; column < to.columns; column += kRun) {
    const int64_t count = std::min(kRun, to.columns - column);
    CopyStrided(gathered, 1, from.At(matrix, row, column), from.column_stride, count, from.dtype);
    Convert(converted, to.dtype, gathered, from.dtype, count);
    CopyStrided(to.At(matrix, row, column), to.column_stride, converted, 1, count, to.dtype);
  }
}

}  // namespace

Matrices Matrices::Of(const Tensor& tensor) {
  if (!tensor) return {};
  const auto size = [&](int from_end) {
    return from_end <= tensor.rank() ? tensor.shape[tensor.rank() - from_end] : 1;
  };
  const auto stride = [&](int from_end) {
    return from_end <= tensor.rank() ? tensor.strides[tensor.rank() - from_end] : 0;
  };
  const bool single = size(3) == 1 || stride(3) == 0;
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .batch = single ? 1 : size(3),
          .rows = size(2),
          .columns = size(1),
          .batch_stride = single ? 0 : stride(3),
          .row_stride = stride(2),
          .column_stride = stride(1)};
}

Matrices ScratchLike(const TenonCore* core, const TenonLaunch* launch, const Matrices& like,
                     TenonDtype dtype, Spacing spacing) {
  const int64_t pitch = spacing == Spacing::kPadded ? PaddedPitch(like.columns) : like.columns;
  const int64_t elements = like.rows * pitch;
  TenonBuffer buffer{sizeof(TenonBuffer)};
  drivers::CheckCore(core->scratch(launch, like.batch * elements * ElementSize(dtype), &buffer));
  return {static_cast<char*>(buffer.address), dtype, like.batch, like.rows, like.columns,
          like.batch == 1 ? 0 : elements,     pitch, 1};
}

void CopyMatrices(const TenonCore* core, const Matrices& to, const Matrices& from) {
  const bool by_columns = to.columns == 1 || (to.row_stride == 1 && to.column_stride != 1);
  if (by_columns && to.rows > 1) return CopyMatrices(core, to.Transposed(), from.Transposed());
  const int64_t grain = std::max<int64_t>(1, kElementsPerTask / to.columns);
  ParallelFor(core, to.batch * to.rows, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin, matrix = i / to.rows, row = i % to.rows; i < end; ++i) {
      CopyRow(to, from, matrix, row);
      if (++row == to.rows) row = 0, ++matrix;
    }
  });
}

}  // namespace tenon::host
