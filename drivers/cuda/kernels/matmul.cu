// A naive kernel for the matrix products that cuBLASLt, in matmul.cc, does not take.
#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/grid.cuh"
#include "drivers/cuda/kernels/support/layout.cuh"

namespace tenon::cuda {
namespace {

template <typename T>
struct Dot {
  TENON_INLINE void operator()(int64_t number) const {
    const Offsets<4> at = layout.Find(number);
    const StridedSpan row = a.From(at[1]), column = b.From(at[2]);
    T sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum = Plus(sum, Times(row.Get<T>(k), column.Get<T>(k)));
    sum = Times(alpha, sum);
    out.Put(at[0], bias ? Plus(sum, Times(beta, bias.Get<T>(at[3]))) : sum);
  }

  Layout<4> layout;
  StridedSpan out, a, b, bias;
  int64_t depth;
  T alpha, beta;
};

template <typename T>
void NaiveGemmIn(Call& call, const Gemm& p) {
  const Dims a = {p.a.strides[0], p.a.strides[1], 0}, b = {p.b.strides[0], 0, p.b.strides[2]};
  ForEach(call, p.out.count(),
          Dot<T>{Layout<4>::Of(p.out.shape, {&p.out.strides, &a, &b, &p.bias.strides},
                               Order::kByMemory),
                 StridedSpan::Of(p.out), StridedSpan::Of(p.a, p.a.strides[2]),
                 StridedSpan::Of(p.b, p.b.strides[1]), StridedSpan::Of(p.bias), p.a.shape[2],
                 T(p.alpha), T(p.beta)});
}

}  // namespace

void NaiveGemm(Call& call, const Gemm& gemm) {
  TENON_IN_REAL(gemm.a.dtype, NaiveGemmIn, call, gemm);
}

}  // namespace tenon::cuda
