// Matrix products on cuBLASLt, which thinks in column-major matrices.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <optional>

#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/portable.h"
#include "drivers/cuda/runtime/library.h"

namespace tenon::cuda {
namespace {

// What NVIDIA recommends for Hopper. A call takes only as much as its algorithm needs.
constexpr uint64_t kMostWorkspace = 32 << 20;
constexpr size_t kMostPlans = 4096;
// Some algorithms put the batch on a dimension of the grid that holds no more.
constexpr int64_t kMostBatch = 65535;

#define TENON_OF_BLAS(function) TENON_FUNCTION_OF(BlasLibrary(), function)

void CheckBlas(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(status == CUBLAS_STATUS_ALLOC_FAILED ? TENON_OUT_OF_MEMORY : TENON_FAILED, what, ": ",
              TENON_OF_BLAS(cublasLtGetStatusString)(status));
}
#define TENON_BLAS(function, ...) CheckBlas(TENON_OF_BLAS(function)(__VA_ARGS__), #function)

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <typename Object, typename Attribute, typename Value>
void Set(cublasStatus_t (*set)(Object*, Attribute, const void*, size_t),
         const Owned<Object*>& object, Attribute attribute, Value value) {
  CheckBlas(set(object.get(), attribute, static_cast<const void*>(&value), sizeof(value)),
            "setting a cuBLASLt attribute");
}

cudaDataType BlasType(TenonDtype dtype) {
  if (IsHalf(dtype)) return dtype == TENON_FLOAT16 ? CUDA_R_16F : CUDA_R_16BF;
  return dtype == TENON_FLOAT32 ? CUDA_R_32F : CUDA_R_64F;
}

// The largest power of two, up to 256, that divides an address and every step from it.
uint32_t AlignmentOf(const void* address, int64_t steps = 0) {
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(address) | steps | 256);
}

// A batch of column-major matrices.
struct Matrix {
  static std::optional<Matrix> Of(const Tensor& tensor) {
    const int64_t rows = tensor.shape[1], columns = tensor.shape[2];
    const int64_t leading = columns == 1 ? rows : tensor.strides[2];
    if ((rows != 1 && tensor.strides[1] != 1) || leading < rows || leading > INT32_MAX) return {};
    const int64_t step = tensor.shape[0] == 1 ? 0 : tensor.strides[0];
    return Matrix{
        tensor.dtype, rows, columns,
        leading,      step, AlignmentOf(tensor.data, (leading | step) * ElementSize(tensor.dtype))};
  }

  Owned<cublasLtMatrixLayout_t> Describe(int32_t batch) const {
    cublasLtMatrixLayout_t made = nullptr;
    TENON_BLAS(cublasLtMatrixLayoutCreate, &made, BlasType(dtype), rows, columns, leading);
    Owned<cublasLtMatrixLayout_t> layout(made, TENON_OF_BLAS(cublasLtMatrixLayoutDestroy));
    Set(TENON_OF_BLAS(cublasLtMatrixLayoutSetAttribute), layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        batch);
    Set(TENON_OF_BLAS(cublasLtMatrixLayoutSetAttribute), layout,
        CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, step);
    return layout;
  }

  auto operator<=>(const Matrix&) const = default;

  TenonDtype dtype;
  int64_t rows, columns, leading, step;
  uint32_t alignment;
};

// As TenonMatmul.
struct Gemm {
  Tensor out, a, b, bias;
  double alpha, beta;
};

// All that the choice of an algorithm depends on.
struct Problem {
  auto operator<=>(const Problem&) const = default;

  std::array<Matrix, 2> factors;  // As they lie in memory.
  std::array<bool, 2> transposed;
  Matrix out;
  int32_t batch;
  uint32_t bias_alignment;  // 0: no bias in the epilogue.
};

struct Described {
  Described(const Problem& problem, const void* bias)
      : a(problem.factors[0].Describe(problem.batch)),
        b(problem.factors[1].Describe(problem.batch)),
        out(problem.out.Describe(problem.batch)) {
    // CUBLAS_COMPUTE_32F does not round float32 factors to TF32.
    const bool doubles = problem.out.dtype == TENON_FLOAT64;
    cublasLtMatmulDesc_t made = nullptr;
    TENON_BLAS(cublasLtMatmulDescCreate, &made, doubles ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
               doubles ? CUDA_R_64F : CUDA_R_32F);
    operation.reset(made);
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
      Set(TENON_OF_BLAS(cublasLtMatmulDescSetAttribute), operation, attribute, value);
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, int32_t{problem.transposed[0] ? CUBLAS_OP_T : CUBLAS_OP_N});
    set(CUBLASLT_MATMUL_DESC_TRANSB, int32_t{problem.transposed[1] ? CUBLAS_OP_T : CUBLAS_OP_N});
    if (problem.bias_alignment == 0) return;
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  }

  Owned<cublasLtMatrixLayout_t> a, b, out;
  Owned<cublasLtMatmulDesc_t> operation{nullptr, TENON_OF_BLAS(cublasLtMatmulDescDestroy)};
};

using Plan = std::optional<cublasLtMatmulHeuristicResult_t>;

Plan Search(cublasLtHandle_t handle, const Problem& problem, const Described& described) {
  cublasLtMatmulPreference_t made = nullptr;
  TENON_BLAS(cublasLtMatmulPreferenceCreate, &made);
  const Owned<cublasLtMatmulPreference_t> preference(
      made, TENON_OF_BLAS(cublasLtMatmulPreferenceDestroy));
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    Set(TENON_OF_BLAS(cublasLtMatmulPreferenceSetAttribute), preference, attribute, value);
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspace);
  // The other ways to split the sum round its parts to the result's dtype.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.factors[0].alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.factors[1].alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.out.alignment);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.out.alignment);
  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status = TENON_OF_BLAS(cublasLtMatmulAlgoGetHeuristic)(
      handle, described.operation.get(), described.a.get(), described.b.get(), described.out.get(),
      described.out.get(), preference.get(), 1, &best, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
  CheckBlas(status, "cublasLtMatmulAlgoGetHeuristic");
  return found > 0 && best.state == CUBLAS_STATUS_SUCCESS ? Plan(best) : Plan();
}

}  // namespace

// Threads may share a handle, since nothing changes it.
struct Blas {
  Owned<cublasLtHandle_t> handle;
  std::map<Problem, Plan> plans;
};

namespace {

std::pair<cublasLtHandle_t, Plan> PlanFor(Device& device, const Problem& problem,
                                          const Described& described) {
  const std::lock_guard lock(device.mutex);
  if (!device.blas) {
    cublasLtHandle_t handle = nullptr;
    TENON_BLAS(cublasLtCreate, &handle);
    device.blas = std::make_shared<Blas>(Blas{{handle, TENON_OF_BLAS(cublasLtDestroy)}});
  }
  auto& [handle, plans] = *device.blas;
  auto known = plans.find(problem);
  if (known == plans.end()) {
    if (plans.size() >= kMostPlans) plans.clear();
    known = plans.emplace(problem, Search(handle.get(), problem, described)).first;
  }
  return {handle.get(), known->second};
}

// The epilogue adds one packed value for each row of the result, unscaled.
bool FitsEpilogue(const Gemm& gemm) {
  const Tensor& bias = gemm.bias;
  return bias && gemm.beta == 1 && bias.HasStrides({0, 1, 0}) && bias.IsAligned(16) &&
         bias.data != gemm.out.data && bias.dtype == gemm.a.dtype && bias.dtype != TENON_FLOAT64;
}

// Takes a column-major result. False, with the bias untouched, if cuBLASLt has no algorithm.
bool RunBlas(Call& call, const Gemm& gemm, Problem problem, bool epilogue) {
  const auto& [out, a, b, bias, alpha, beta] = gemm;
  problem.bias_alignment = epilogue ? AlignmentOf(bias.data) : 0;
  const Described described(problem, bias.data);
  const auto [handle, plan] = PlanFor(call.device(), problem, described);
  if (!plan) return false;
  void* workspace = call.Workspace(plan->workspaceSize);
  const bool accumulates = bias && !epilogue;
  if (accumulates && bias.data != out.data) Copy(call, out, bias);
  const std::array<double, 2> doubles = {alpha, accumulates ? beta : 0};
  const std::array<float, 2> floats = {float(doubles[0]), float(doubles[1])};
  const auto factor = [&](int which) -> const void* {
    if (gemm.out.dtype == TENON_FLOAT64) return &doubles[which];
    return &floats[which];
  };
  const cublasStatus_t status = TENON_OF_BLAS(cublasLtMatmul)(
      handle, described.operation.get(), factor(0), a.data, described.a.get(), b.data,
      described.b.get(), factor(1), out.data, described.out.get(), out.data, described.out.get(),
      &plan->algo, workspace, plan->workspaceSize, call.stream());
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  CheckBlas(status, "cublasLtMatmul");
  return true;
}

// False if cuBLASLt has no algorithm.
bool RunGemm(Call& call, Gemm gemm) {
  auto& [out, a, b, bias, alpha, beta] = gemm;
  // A row-major result is the column-major product of the transposes, in the other order.
  if (Matrix::Of(out.Transposed(1, 2)) || !Matrix::Of(out)) {
    std::swap(a, b);
    for (Tensor* tensor : {&out, &a, &b, &bias}) *tensor = tensor->Transposed(1, 2);
  }
  const Dims column_major = {0, 2, 1};
  const Tensor place = out;
  if (!Matrix::Of(out)) out = call.Scratch(out.dtype, out.shape, column_major);
  Problem problem{.out = *Matrix::Of(out), .batch = static_cast<int32_t>(out.shape[0])};
  for (const int i : {0, 1}) {
    Tensor& factor = i == 0 ? a : b;
    problem.transposed[i] = !Matrix::Of(factor) && Matrix::Of(factor.Transposed(1, 2));
    if (!problem.transposed[i] && !Matrix::Of(factor)) {
      factor = call.DenseInput(factor, factor.dtype, column_major);
    }
    problem.factors[i] = *Matrix::Of(problem.transposed[i] ? factor.Transposed(1, 2) : factor);
  }
  if (!(FitsEpilogue(gemm) && RunBlas(call, gemm, problem, /*epilogue=*/true)) &&
      !RunBlas(call, gemm, problem, /*epilogue=*/false)) {
    return false;
  }
  if (out.data != place.data) Copy(call, place, out);
  return true;
}

}  // namespace

bool Matmul(Call& call, const TenonMatmul& args) {
  const Gemm all{args.out,   args.a,   args.b, args.beta != 0 ? args.bias : nullptr,
                 args.alpha, args.beta};
  if (!IsFloating(all.a.dtype) ||
      std::max({all.out.shape[1], all.out.shape[2], all.a.shape[2]}) > INT32_MAX) {
    return false;
  }
  for (int64_t first = 0; first < all.out.shape[0]; first += kMostBatch) {
    Gemm part = all;
    for (Tensor* tensor : {&part.out, &part.a, &part.b, &part.bias}) {
      *tensor = tensor->Narrowed(0, first, std::min(kMostBatch, all.out.shape[0] - first));
    }
    if (RunGemm(call, part)) continue;
    call.NoteFallback("cuBLASLt", "it has no algorithm");
    if (first == 0) return false;
    Descriptors of;  // It is too late to decline.
    RunPortable(call, &TenonKernels::matmul,
                {0, of(part.out), of(part.a), of(part.b), of(part.bias), all.alpha, all.beta});
  }
  return true;
}

}  // namespace tenon::cuda
