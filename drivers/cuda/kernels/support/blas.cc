#include "drivers/cuda/kernels/support/blas.h"

#include <cublasLt.h>

#include <bit>
#include <map>

#include "drivers/cuda/runtime/library.h"

namespace tenon::cuda {
namespace {

// What NVIDIA recommends for Hopper. A call takes only as much as its algorithm needs.
constexpr uint64_t kMostWorkspace = 32 << 20;
constexpr size_t kMostPlans = 4096;

constexpr size_t kFineScalesVersion = 120900;
constexpr int kScaleModeOfA = 31;
static_assert(CUBLASLT_MATMUL_DESC_TRANSB == CUBLASLT_MATMUL_DESC_TRANSA + 1 &&
              CUBLASLT_MATMUL_DESC_B_SCALE_POINTER == CUBLASLT_MATMUL_DESC_A_SCALE_POINTER + 1);
#if CUBLAS_VERSION >= 120900
static_assert(CUBLASLT_MATMUL_DESC_A_SCALE_MODE == kScaleModeOfA &&
              CUBLASLT_MATMUL_DESC_B_SCALE_MODE == kScaleModeOfA + 1 &&
              CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F == static_cast<int>(ScaleMode::kLine) &&
              CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F == static_cast<int>(ScaleMode::kPiece) &&
              CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F == static_cast<int>(ScaleMode::kSquare));
#endif

#define TENON_OF_BLAS(function) TENON_FUNCTION_OF(BlasLibrary(), function)

void CheckBlas(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Error(status == CUBLAS_STATUS_ALLOC_FAILED ? TENON_OUT_OF_MEMORY : TENON_FAILED, what, ": ",
              TENON_OF_BLAS(cublasLtGetStatusString)(status));
}
#define TENON_BLAS(function, ...) CheckBlas(TENON_OF_BLAS(function)(__VA_ARGS__), #function)

bool IsRefusal(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH;
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <typename Object, typename Attribute, typename Value>
void Set(cublasStatus_t (*set)(Object*, Attribute, const void*, size_t),
         const Owned<Object*>& object, Attribute attribute, Value value) {
  CheckBlas(set(object.get(), attribute, static_cast<const void*>(&value), sizeof(value)),
            "setting a cuBLASLt attribute");
}

cudaDataType BlasType(TenonDtype dtype) {
  if (drivers::IsFloat8(dtype)) return dtype == TENON_FLOAT8_E4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  if (IsHalf(dtype)) return dtype == TENON_FLOAT16 ? CUDA_R_16F : CUDA_R_16BF;
  return dtype == TENON_FLOAT32 ? CUDA_R_32F : CUDA_R_64F;
}

// The largest power of two, up to 256, that divides an address and every step from it.
uint32_t AlignmentOf(const void* address, int64_t steps = 0) {
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(address) | steps | 256);
}

Owned<cublasLtMatrixLayout_t> Describe(const Matrix& matrix, int32_t batch) {
  cublasLtMatrixLayout_t made = nullptr;
  TENON_BLAS(cublasLtMatrixLayoutCreate, &made, BlasType(matrix.dtype), matrix.rows, matrix.columns,
             matrix.leading);
  Owned<cublasLtMatrixLayout_t> layout(made, TENON_OF_BLAS(cublasLtMatrixLayoutDestroy));
  const auto set = TENON_OF_BLAS(cublasLtMatrixLayoutSetAttribute);
  Set(set, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
  Set(set, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.step);
  return layout;
}

Owned<cublasLtMatmulDesc_t> Describe(const Problem& problem, const Extras& extras) {
  const bool doubles = problem.out.dtype == TENON_FLOAT64;
  const cublasComputeType_t floats =
      problem.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  cublasLtMatmulDesc_t made = nullptr;
  TENON_BLAS(cublasLtMatmulDescCreate, &made, doubles ? CUBLAS_COMPUTE_64F : floats,
             doubles ? CUDA_R_64F : CUDA_R_32F);
  Owned<cublasLtMatmulDesc_t> operation(made, TENON_OF_BLAS(cublasLtMatmulDescDestroy));
  const auto set = [&](int attribute, auto value) {
    Set(TENON_OF_BLAS(cublasLtMatmulDescSetAttribute), operation,
        static_cast<cublasLtMatmulDescAttributes_t>(attribute), value);
  };
  // Each attribute of B follows that of A.
  for (const int i : {0, 1}) {
    if (problem.transposed[i]) set(CUBLASLT_MATMUL_DESC_TRANSA + i, int32_t{CUBLAS_OP_T});
    if (problem.scaled) set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER + i, extras.scales[i]);
    if (problem.scale_modes[i] != ScaleMode::kTensor)
      set(kScaleModeOfA + i, problem.scale_modes[i]);
  }
  if (problem.fast_accumulation) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  if (extras.bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS});
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, extras.bias);
  }
  return operation;
}

}  // namespace

// Threads may share one, since cuBLASLt only reads the descriptors and the handle.
struct Plan {
  Problem problem;
  cublasLtHandle_t handle;
  Owned<cublasLtMatrixLayout_t> a, b, out;
  Owned<cublasLtMatmulDesc_t> operation;  // With the extras of the first call.
  cublasLtMatmulHeuristicResult_t best;
};

struct Blas {
  Owned<cublasLtHandle_t> handle;
  std::map<Problem, std::shared_ptr<const Plan>> plans;  // Null where there is no algorithm.
};

namespace {

std::shared_ptr<const Plan> Search(cublasLtHandle_t handle, const Problem& problem,
                                   const Extras& extras) {
  Plan plan{problem,
            handle,
            Describe(problem.factors[0], problem.batch),
            Describe(problem.factors[1], problem.batch),
            Describe(problem.out, problem.batch),
            Describe(problem, extras)};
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
  int found = 0;
  const cublasStatus_t status = TENON_OF_BLAS(cublasLtMatmulAlgoGetHeuristic)(
      handle, plan.operation.get(), plan.a.get(), plan.b.get(), plan.out.get(), plan.out.get(),
      preference.get(), 1, &plan.best, &found);
  // It calls scales invalid if it lacks them for these dtypes.
  if (IsRefusal(status) || status == CUBLAS_STATUS_INVALID_VALUE) return nullptr;
  CheckBlas(status, "cublasLtMatmulAlgoGetHeuristic");
  if (found == 0 || plan.best.state != CUBLAS_STATUS_SUCCESS) return nullptr;
  return std::make_shared<const Plan>(std::move(plan));
}

}  // namespace

std::optional<Matrix> Matrix::Of(const Tensor& tensor) {
  const int64_t rows = tensor.shape[1], columns = tensor.shape[2];
  const int64_t leading = columns == 1 ? rows : tensor.strides[2];
  if ((rows != 1 && tensor.strides[1] != 1) || leading < rows || leading > INT32_MAX) return {};
  const int64_t step = tensor.shape[0] == 1 ? 0 : tensor.strides[0];
  const uint32_t alignment = AlignmentOf(tensor.data, (leading | step) * ElementSize(tensor.dtype));
  return Matrix{tensor.dtype, rows, columns, leading, step, alignment};
}

bool HasFineScales(const Device& device) {
  return device.properties.major == 9 && TENON_OF_BLAS(cublasLtGetVersion)() >= kFineScalesVersion;
}

Product::Product(Call& call, Problem problem, const Extras& extras) : call_(call), extras_(extras) {
  problem.scaled = extras.scales[0] != nullptr;
  problem.bias_alignment = extras.bias != nullptr ? AlignmentOf(extras.bias) : 0;
  Device& device = call.device();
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
    known = plans.emplace(problem, Search(handle.get(), problem, extras)).first;
  }
  plan_ = known->second;
}

bool Product::Run(void* out, const void* a, const void* b, double alpha, double beta) const {
  const Plan& plan = *plan_;
  Owned<cublasLtMatmulDesc_t> own(nullptr, nullptr);
  if (extras_.bias != nullptr || plan.problem.scaled) own = Describe(plan.problem, extras_);
  const std::array<double, 2> doubles = {alpha, beta};
  const std::array<float, 2> floats = {float(alpha), float(beta)};
  const auto factor = [&](int which) -> const void* {
    if (plan.problem.out.dtype == TENON_FLOAT64) return &doubles[which];
    return &floats[which];
  };
  const cublasStatus_t status = TENON_OF_BLAS(cublasLtMatmul)(
      plan.handle, (own ? own : plan.operation).get(), factor(0), a, plan.a.get(), b, plan.b.get(),
      factor(1), out, plan.out.get(), out, plan.out.get(), &plan.best.algo,
      call_.Workspace(plan.best.workspaceSize), plan.best.workspaceSize, call_.stream());
  if (IsRefusal(status)) return false;
  CheckBlas(status, "cublasLtMatmul");
  return true;
}

}  // namespace tenon::cuda
