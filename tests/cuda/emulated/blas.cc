// cuBLASLt, as its manual defines the product. To reach all the driver's paths it has no algorithm
// for a depth of 7, and none with a bias for an odd depth.
#include <cublasLt.h>

#include <cstring>
#include <map>
#include <vector>

#include "tests/cuda/emulated/stream.h"
#include "tests/cuda/emulated/values.h"

namespace {

constexpr size_t kWorkspace = 4096;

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

cublasStatus_t Set(void* descriptor, int attribute, const void* value, size_t size, bool wide) {
  if (size != (wide ? 8 : 4)) return CUBLAS_STATUS_INVALID_VALUE;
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
    WithType(type, [&]<typename T>(T) {
      for (int64_t i = 0; i < rows * columns; ++i) {
        const int64_t row = by_rows ? i / columns : i % rows,
                      column = by_rows ? i % columns : i / rows;
        values[i] = static_cast<const T*>(data)[n * step + row * down + column * across];
      }
    });
    return values;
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

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t) { return "a call broke cuBLASLt's rules"; }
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
             attribute == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t,
                                        cudaDataType_t scale) {
  return Make(operation, {{CUBLASLT_MATMUL_DESC_SCALE_TYPE, scale}});
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return Destroy(operation);
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t size) {
  return Set(operation, attribute, value, size, attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER);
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
  return Set(wishes, attribute, value, size, attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
}

// The algorithm is the alignments that it was promised.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t wishes, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  const int64_t depth =
      Matrix(a, nullptr, Transposes(operation, CUBLASLT_MATMUL_DESC_TRANSA)).columns;
  *count = depth != 7;
  if (HasBias(operation) && depth % 2 != 0) return CUBLAS_STATUS_NOT_SUPPORTED;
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
               a.type == b.type &&
               (a.type == d.type || (d.type == CUDA_R_32F && SizeOf(a.type) == 2)) &&
               doubles == (d.type == CUDA_R_64F) && workspace_size >= kWorkspace &&
               reinterpret_cast<uintptr_t>(workspace) % 256 == 0;
  const uint64_t* alignment = algorithm->data;
  for (const Matrix& each : {a, b, c, d}) {
    valid = valid && each.batch == d.batch && d.batch <= 65535 &&
            reinterpret_cast<uintptr_t>(each.data) % *alignment++ == 0;
  }
  if (!valid) return CUBLAS_STATUS_INVALID_VALUE;

  const auto number = [&](const void* at) {
    return doubles ? *static_cast<const double*>(at) : *static_cast<const float*>(at);
  };
  const uint64_t bias =
      HasBias(operation) ? Of(operation).Get(CUBLASLT_MATMUL_DESC_BIAS_POINTER) : 0;
  const auto multiply = [=, alpha = number(alpha), beta = number(beta)]<typename T>(T) {
    std::memset(workspace, 0xff, kWorkspace);
    for (int64_t n = 0; n < d.batch; ++n) {
      const std::vector<double> rows = a.Read(n, true), columns = b.Read(n, false),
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
