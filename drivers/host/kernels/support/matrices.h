#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_MATRICES_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_MATRICES_H_

#include <algorithm>
#include <cstdint>

#include "drivers/common/dtypes.h"
#include "drivers/common/tensor.h"
#include "tenon/driver.h"

namespace tenon::host {

using drivers::Tensor;

inline int64_t CeilingOf(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

// A batch of matrices as BLAS takes them, and small enough to pass by value in an inner loop. A
// batch of one is broadcast.
struct Matrices {
  // A batch, a matrix, or a vector as one row. An absent tensor gives no data.
  static Matrices Of(const Tensor& tensor);

  char* At(int64_t matrix, int64_t row = 0, int64_t column = 0) const {
    return data + drivers::ElementSize(dtype) *
                      (matrix * batch_stride + row * row_stride + column * column_stride);
  }
  Matrices One(int64_t matrix) const {
    return {At(matrix), dtype, 1, rows, columns, 0, row_stride, column_stride};
  }
  // At most `height` by `width`, from a row and column on.
  Matrices Block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    Matrices block = *this;
    block.data = At(0, row, column);
    block.rows = std::min(height, rows - row);
    block.columns = std::min(width, columns - column);
    return block;
  }
  Matrices Transposed() const {
    return {data, dtype, batch, columns, rows, batch_stride, column_stride, row_stride};
  }
  // Whether BLAS can describe each matrix as rows that lie Pitch() apart.
  bool RowMajor() const {
    return (columns == 1 || column_stride == 1) && (rows == 1 || row_stride >= columns);
  }
  int64_t Pitch() const { return rows == 1 ? columns : row_stride; }
  // Row-major, with no gaps.
  bool Contiguous() const {
    return RowMajor() && Pitch() == columns && (batch == 1 || batch_stride == rows * columns);
  }

  char* data;
  TenonDtype dtype;
  int64_t batch, rows, columns;
  int64_t batch_stride, row_stride, column_stride;
};

// Rows of float32 that lie this far apart fall into a few sets of the caches, so a walk down a
// column evicts itself. On huge pages that holds for every level, and halves sgemm's speed.
inline bool Collides(int64_t pitch) { return pitch % 128 == 0; }
inline int64_t PaddedPitch(int64_t columns) { return Collides(columns) ? columns + 16 : columns; }

enum class Spacing { kDense, kPadded };

// Row-major matrices of like's shape in scratch memory, with no values yet.
Matrices ScratchLike(const TenonCore* core, const TenonLaunch* launch, const Matrices& like,
                     TenonDtype dtype, Spacing spacing);

// to = from, for the dtypes that Convert takes.
void CopyMatrices(const TenonCore* core, const Matrices& to, const Matrices& from);

// out = alpha * a @ b + beta * out. With beta 0, `out` is not read.
struct Gemm {
  int64_t MultiplyAdds() const { return out.rows * out.columns * a.columns; }

  Matrices out, a, b;
  float alpha, beta;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_MATRICES_H_
