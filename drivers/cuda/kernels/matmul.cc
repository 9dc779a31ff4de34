// Matrix products on cuBLASLt.
#include <algorithm>

#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/blas.h"
#include "drivers/cuda/kernels/support/portable.h"

namespace tenon::cuda {
namespace {

// Some algorithms put the batch on a dimension of the grid that holds no more.
constexpr int64_t kMostBatch = 65535;

// As TenonMatmul.
struct Gemm {
  Tensor out, a, b, bias;
  double alpha, beta;
};

// The epilogue adds one packed value for each row of the result, unscaled.
bool FitsEpilogue(const Gemm& gemm) {
  const Tensor& bias = gemm.bias;
  return bias && gemm.beta == 1 && bias.HasStrides({0, 1, 0}) && bias.IsAligned(16) &&
         bias.data != gemm.out.data && bias.dtype == gemm.a.dtype && bias.dtype != TENON_FLOAT64;
}

// Takes a column-major result. False, with the bias untouched, if cuBLASLt has no algorithm.
bool RunBlas(Call& call, const Gemm& gemm, const Problem& problem, bool epilogue) {
  const auto& [out, a, b, bias, alpha, beta] = gemm;
  const Product product(call, problem, {.bias = epilogue ? bias.data : nullptr});
  if (!product) return false;
  const bool accumulates = bias && !epilogue;
  if (accumulates && bias.data != out.data) Copy(call, out, bias);
  return product.Run(out.data, a.data, b.data, alpha, accumulates ? beta : 0);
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
  problem.tf32 = a.dtype == TENON_FLOAT32 && (call.launch().flags & TENON_LAUNCH_TF32_MATMUL) != 0;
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
