// cuBLASLt, as its manual defines the product. To reach all the driver's paths it has no algorithm
// for a depth of 7 or 112, and none with a bias for an odd depth or one of 144.
// EMULATED_REFUSED_DEPTH names a depth to refuse in place of 7 and 112.
#include <cublasLt.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <vector>

#include "drivers/common/settings.h"
#include "tests/cuda/emulated/stream.h"
#include "tests/cuda/emulated/values.h"

namespace {

constexpr size_t kWorkspace = 4096;

// The manual's numbers, some of which an older toolkit's header lacks.
constexpr int kComputeType = 0, kScaleModeOfA = 31;
constexpr uint64_t kScalar = 0, kOuterVector = 3, kVector128 = 4, kBlock128 = 5;

int64_t Setting(const char* name, int64_t otherwise) {
  return tenon::drivers::IntegerSetting(name, 0, 1 << 20).value_or(otherwise);
}

bool IsFloat8(cudaDataType type) { return type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2; }
int64_t BytesOf(cudaDataType type) { return IsFloat8(type) ? 1 : SizeOf(type); }

double ToTf32(double value) {
  if (value != value) return value;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(static_cast<float>(value)) + 0x1000) &
                              ~0x1fffU);
}

// What an opaque descriptor points to.
struct Attributes {
  uint64_t Get(int attribute, uint64_t otherwise = 0) const {
    return values.contains(attribute) ? values.at(attribute) : otherwise;
  }

  std::map<int, uint64_t> values;
};

Attributes& Of(void* descriptor) { return *static_cast<Attributes*>(descriptor); }

template <typename Descriptor>
cublasStatus_t Make(Descriptor* descriptor, std::map<int, uint64_t> values) {
  *descriptor = reinterpret_cast<Descriptor>(new Attributes{std::move(values)});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t Destroy(void* descriptor) {
  delete &Of(descriptor);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t Set(void* descriptor, int attribute, const void* value, size_t size, size_t wanted) {
  if (size != wanted) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&(Of(descriptor).values[attribute] = 0), value, size);
  return CUBLAS_STATUS_SUCCESS;
}

// A batch of column-major matrices, after its operation.
struct Matrix {
  explicit Matrix(cublasLtMatrixLayout_t layout, const void* data = nullptr,
                  bool transposed = false)
      : data(const_cast<void*>(data)),
        type(static_cast<cudaDataType>(Of(layout).Get(CUBLASLT_MATRIX_LAYOUT_TYPE))),
        batch(Of(layout).Get(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1)),
        rows(Of(layout).Get(CUBLASLT_MATRIX_LAYOUT_ROWS)),
        columns(Of(layout).Get(CUBLASLT_MATRIX_LAYOUT_COLS)),
        step(Of(layout).Get(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)),
        across(Of(layout).Get(CUBLASLT_MATRIX_LAYOUT_LD)) {
    if (!transposed) return;
    std::swap(rows, columns);
    std::swap(down, across);
  }

  // Row by row, or column by column.
  std::vector<double> Read(int64_t n, bool by_rows) const {
    std::vector<double> values(rows * columns);
    const auto read = [&]<typename T>(T) {
      for (int64_t i = 0; i < rows * columns; ++i) {
        const int64_t row = by_rows ? i / columns : i % rows,
                      column = by_rows ? i % columns : i / rows;
        values[i] = static_cast<double>(
            static_cast<const T*>(data)[n * step + row * down + column * across]);
      }
    };
    if (type == CUDA_R_8F_E4M3) read(__nv_fp8_e4m3());
    if (type == CUDA_R_8F_E5M2) read(__nv_fp8_e5m2());
    if (!IsFloat8(type)) WithType(type, read);
    return values;
  }

  // Whether the start of every column of every matrix is so aligned.
  bool IsAligned(uint64_t bytes) const {
    const uint64_t steps = std::max(down, across) | (batch > 1 ? step : 0);
    return (reinterpret_cast<uintptr_t>(data) | steps * BytesOf(type)) % bytes == 0;
  }

  void* data;
  cudaDataType type;
  int64_t batch, rows, columns, step, down = 1, across;
};

bool Transposes(cublasLtMatmulDesc_t operation, int attribute) {
  return Of(operation).Get(attribute) == CUBLAS_OP_T;
}

bool HasBias(cublasLtMatmulDesc_t operation) {
  return Of(operation).Get(CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_BIAS;
}

// Those of A, which has `lines` rows after its operation, or of B, which has so many columns.
struct Scales {
  Scales(cublasLtMatmulDesc_t operation, int which, int64_t lines, int64_t depth)
      : data(reinterpret_cast<const float*>(
            Of(operation).Get(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER + which))),
        mode(Of(operation).Get(kScaleModeOfA + which)),
        lines(lines),
        padded_blocks((depth + 511) / 512 * 4) {}

  double At(int64_t line, int64_t k) const {
    if (data == nullptr) return 1;
    if (mode == kVector128) return data[k / 128 * lines + line];
    if (mode == kBlock128) return data[line / 128 * padded_blocks + k / 128];
    return data[mode == kOuterVector ? line : 0];
  }

  const float* data;
  uint64_t mode;
  int64_t lines, padded_blocks;
};

bool HasTypesAndScales(cublasLtMatmulDesc_t operation, const Matrix& a, const Matrix& b,
                       const Matrix& d) {
  const Scales of_a(operation, 0, 0, 0), of_b(operation, 1, 0, 0);
  const uint64_t compute = Of(operation).Get(kComputeType);
  const bool fast = Of(operation).Get(CUBLASLT_MATMUL_DESC_FAST_ACCUM) != 0;
  if (!IsFloat8(a.type)) {
    return a.type == b.type &&
           (a.type == d.type || (d.type == CUDA_R_32F && SizeOf(a.type) == 2)) &&
           (compute == CUBLAS_COMPUTE_64F) == (d.type == CUDA_R_64F) &&
           (compute != CUBLAS_COMPUTE_32F_FAST_TF32 || a.type == CUDA_R_32F) &&
           of_a.data == nullptr && of_b.data == nullptr;
  }
  const int64_t capability = Setting("EMULATED_CAPABILITY", 9);
  bool modes = of_a.mode == of_b.mode;
  if (of_a.mode >= kVector128) {
    modes = std::min(of_a.mode, of_b.mode) == kVector128 && d.rows % 4 == 0 && d.columns % 4 == 0 &&
            !fast;
  }
  if (of_a.mode != kScalar) modes = modes && capability == 9 && cublasLtGetVersion() >= 120900;
  return modes && capability >= 9 && compute == CUBLAS_COMPUTE_32F && IsFloat8(b.type) &&
         (a.type == CUDA_R_8F_E4M3 || b.type == CUDA_R_8F_E4M3) &&
         Transposes(operation, CUBLASLT_MATMUL_DESC_TRANSA) &&
         !Transposes(operation, CUBLASLT_MATMUL_DESC_TRANSB) && a.columns % 16 == 0 &&
         d.rows * BytesOf(d.type) % 16 == 0 && a.IsAligned(16) && b.IsAligned(16) &&
         d.IsAligned(16) && !(HasBias(operation) && d.type == CUDA_R_32F) &&
         (reinterpret_cast<uintptr_t>(of_a.data) | reinterpret_cast<uintptr_t>(of_b.data)) % 16 ==
             0;
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t) { return "a call broke cuBLASLt's rules"; }
size_t cublasLtGetVersion() { return Setting("EMULATED_BLAS_VERSION", 130100); }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return Make(handle, {}); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return Destroy(handle); }

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  if (leading < static_cast<int64_t>(rows)) return CUBLAS_STATUS_INVALID_VALUE;
  return Make(layout, {{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                       {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                       {CUBLASLT_MATRIX_LAYOUT_COLS, columns},
                       {CUBLASLT_MATRIX_LAYOUT_LD, leading}});
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return Destroy(layout);
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t size) {
  return Set(layout, attribute, value, size,
             attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET ? 8 : 4);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  return Make(operation, {{kComputeType, compute}, {CUBLASLT_MATMUL_DESC_SCALE_TYPE, scale}});
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return Destroy(operation);
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
  const bool pointer = attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER ||
                       attribute == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER ||
                       attribute == CUBLASLT_MATMUL_DESC_B_SCALE_POINTER;
  return Set(operation, attribute, value, size,
             pointer ? 8 : (attribute == CUBLASLT_MATMUL_DESC_FAST_ACCUM ? 1 : 4));
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes) {
  return Make(wishes, {});
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) {
  return Destroy(wishes);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t wishes,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t size) {
  return Set(wishes, attribute, value, size,
             attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4);
}

// The algorithm is the alignments that it was promised.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a_layout,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t wishes, int, cublasLtMatmulHeuristicResult_t results[], int* count) {
  const Matrix a(a_layout, nullptr, Transposes(operation, CUBLASLT_MATMUL_DESC_TRANSA));
  const int64_t depth = a.columns;
  const auto refused = tenon::drivers::IntegerSetting("EMULATED_REFUSED_DEPTH", -1, 1 << 20);
  *count = refused ? depth != *refused : depth != 7 && depth != 112;
  if (!HasTypesAndScales(operation, a, Matrix(b), Matrix(d)) ||
      (HasBias(operation) && (depth % 2 != 0 || depth == 144))) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  results[0] = {.workspaceSize = kWorkspace};
  for (int i = 0; i < 4; ++i) {
    results[0].algo.data[i] = Of(wishes).Get(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i, 256);
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout,
                              const void* b_data, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c_data, cublasLtMatrixLayout_t c_layout, void* d_data,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_size, cudaStream_t stream) {
  const Matrix a(a_layout, a_data, Transposes(operation, CUBLASLT_MATMUL_DESC_TRANSA));
  const Matrix b(b_layout, b_data, Transposes(operation, CUBLASLT_MATMUL_DESC_TRANSB));
  const Matrix c(c_layout, c_data), d(d_layout, d_data);
  const bool doubles = Of(operation).Get(CUBLASLT_MATMUL_DESC_SCALE_TYPE) == CUDA_R_64F;
  bool valid = a.rows == d.rows && b.columns == d.columns && a.columns == b.rows &&
               HasTypesAndScales(operation, a, b, d) && doubles == (d.type == CUDA_R_64F) &&
               workspace_size >= kWorkspace && reinterpret_cast<uintptr_t>(workspace) % 256 == 0;
  const uint64_t* alignment = algorithm->data;
  for (const Matrix& each : {a, b, c, d}) {
    valid = valid && each.batch == d.batch && d.batch <= 65535 && each.IsAligned(*alignment++);
  }
  if (!valid) return CUBLAS_STATUS_INVALID_VALUE;

  const auto number = [&](const void* at) {
    return doubles ? *static_cast<const double*>(at) : *static_cast<const float*>(at);
  };
  const uint64_t bias =
      HasBias(operation) ? Of(operation).Get(CUBLASLT_MATMUL_DESC_BIAS_POINTER) : 0;
  const Scales of_a(operation, 0, a.rows, a.columns), of_b(operation, 1, b.columns, b.rows);
  const bool tf32 = Of(operation).Get(kComputeType) == CUBLAS_COMPUTE_32F_FAST_TF32;
  const auto lines = [=](const Matrix& matrix, int64_t n, bool by_rows, const Scales& scales) {
    std::vector<double> values = matrix.Read(n, by_rows);
    for (int64_t i = 0; i < std::ssize(values) && (tf32 || scales.data != nullptr); ++i) {
      values[i] = tf32 ? ToTf32(values[i]) : values[i] * scales.At(i / a.columns, i % a.columns);
    }
    return values;
  };
  const auto multiply = [=, alpha = number(alpha), beta = number(beta)]<typename T>(T) {
    std::memset(workspace, 0xff, kWorkspace);
    for (int64_t n = 0; n < d.batch; ++n) {
      const std::vector<double> rows = lines(a, n, true, of_a), columns = lines(b, n, false, of_b),
                                old = c.Read(n, false);
      for (int64_t i = 0; i < d.rows * d.columns; ++i) {
        const int64_t row = i % d.rows, column = i / d.rows, depth = a.columns;
        double sum = 0;
        for (int64_t k = 0; k < depth; ++k)
          sum += rows[row * depth + k] * columns[column * depth + k];
        sum = alpha * sum + (beta != 0 ? beta * old[i] : 0);
        if (bias != 0) sum += static_cast<double>(reinterpret_cast<const T*>(bias)[row]);
        static_cast<T*>(d.data)[n * d.step + row + column * d.across] = static_cast<T>(sum);
      }
    }
  };
  return stream->Launch([=] { WithType(d.type, multiply); }) ? CUBLAS_STATUS_SUCCESS
                                                             : CUBLAS_STATUS_EXECUTION_FAILED;
}
