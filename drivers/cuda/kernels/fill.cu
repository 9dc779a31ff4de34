#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/grid.cuh"
#include "drivers/cuda/kernels/support/layout.cuh"
#include "drivers/cuda/kernels/support/mapping.h"

namespace tenon::cuda {
namespace {

template <typename T>
struct Arange {
  TENON_INLINE void operator()(int64_t i) const {
    out.Put(layout.Find(i)[0], Plus(start, Times(static_cast<T>(i), step)));
  }

  Layout<1> layout;
  StridedSpan out;
  T start, step;
};

template <typename T>
void ArangeIn(Call& call, const Tensor& out, const TenonScalar& start, const TenonScalar& step) {
  ForEach(
      call, out.count(),
      Arange<T>{Layout<1>::Of(out.shape, {&out.strides}, Order::kRowMajor), StridedSpan::Of(out),
                ValueOf<T>(&start, kDtypeOf<T>), ValueOf<T>(&step, kDtypeOf<T>)});
}

void FillReal(Call& call, const Tensor& out, const TenonScalar& value) {
  RunMapping(call, {.op = kIdentity,
                    .compute = out.dtype == TENON_BOOL ? TENON_BOOL : Widened(out.dtype),
                    .out = out,
                    .constants = {&value}});
}

}  // namespace

void FillWith(Call& call, const Tensor& out, int64_t value) {
  FillReal(call, out, {.dtype = TENON_INT64, .integer = value, .real = double(value)});
}

bool Fill(Call& call, const TenonFill& args) {
  const Tensor out = args.out;
  const TenonScalar &start = *args.start, *step = args.step;
  if (IsComplex(out.dtype) && step == nullptr) {
    FillReal(call, out.Part(0), start);
    FillReal(call, out.Part(1),
             {.dtype = TENON_FLOAT64, .real = IsComplex(start.dtype) ? start.imaginary : 0});
  } else if (IsComplex(out.dtype) || IsComplex(start.dtype) ||
             (step != nullptr && IsComplex(step->dtype))) {
    return false;
  } else if (step == nullptr) {
    FillReal(call, out, start);
  } else if (start.dtype == TENON_INT64 && step->dtype == TENON_INT64) {
    ArangeIn<int64_t>(call, out, start, *step);
  } else {
    ArangeIn<double>(call, out, start, *step);
  }
  return true;
}

}  // namespace tenon::cuda
