// One product on cuBLASLt, which thinks in column-major matrices.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_BLAS_H_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_BLAS_H_

#include <array>
#include <compare>
#include <memory>
#include <optional>

#include "drivers/cuda/kernels/support/call.h"

namespace tenon::cuda {

// A batch of column-major matrices.
struct Matrix {
  // Nothing if the tensor, of rank 3, does not lie as one.
  static std::optional<Matrix> Of(const Tensor& tensor);

  auto operator<=>(const Matrix&) const = default;

  TenonDtype dtype;
  int64_t rows, columns, leading, step;
  uint32_t alignment;
};

// What one scale of a float8 factor covers. These are cublasLtMatmulMatrixScale_t's numbers, which
// a toolkit before 12.9 lacks.
enum class ScaleMode : int32_t { kTensor = 0, kLine = 3, kPiece = 4, kSquare = 5 };
inline constexpr int64_t kScaleBlock = 128;  // The length of a piece, and the side of a square.
// Whether the device and the library have any mode but kTensor.
bool HasFineScales(const Device& device);

// All that the choice of an algorithm depends on.
struct Problem {
  auto operator<=>(const Problem&) const = default;

  std::array<Matrix, 2> factors;  // As they lie in memory.
  std::array<bool, 2> transposed;
  Matrix out;
  int32_t batch;
  bool tf32, fast_accumulation;
  std::array<ScaleMode, 2> scale_modes;
  bool scaled;              // Product sets these two.
  uint32_t bias_alignment;  // 0: no bias.
};

// Device memory that a product reads besides its matrices. Each may be null.
struct Extras {
  const void* bias;  // One packed value of the result's dtype for each of its rows.
  std::array<const void*, 2> scales;
};

struct Plan;

class Product {
 public:
  Product(Call& call, Problem problem, const Extras& extras);

  // Whether cuBLASLt has an algorithm.
  explicit operator bool() const { return plan_ != nullptr; }
  // out = alpha * a @ b + beta * out + bias. False if cuBLASLt refuses it after all.
  bool Run(void* out, const void* a, const void* b, double alpha = 1, double beta = 0) const;

 private:
  Call& call_;
  Extras extras_;
  std::shared_ptr<const Plan> plan_;
};

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_BLAS_H_
