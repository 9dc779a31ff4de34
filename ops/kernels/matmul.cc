// mm, addmm, bmm and baddbmm on the driver's matmul.
#include <ATen/ExpandUtils.h>

#include "ops/kernels/common.h"

namespace tenon {
namespace {

// Describes `tensor` broadcast to `shape`, as a batch of one if that has two dimensions.
const TenonTensor* AsBatch(KernelCall& call, const TenonTensor* described, const Tensor& tensor,
                           at::IntArrayRef shape) {
  std::array<int64_t, 3> sizes{1, 1, 1}, strides{};
  std::ranges::copy(shape, sizes.end() - shape.size());
  for (int64_t back = 1; back <= tensor.dim(); ++back) {
    if (tensor.size(-back) == sizes[3 - back]) strides[3 - back] = tensor.stride(-back);
  }
  return call.Reshaped(described, sizes, strides);
}

template <int rank>
bool Multiply(const Tensor& bias, const Tensor& a, const Tensor& b, const Scalar& beta,
              const Scalar& alpha, const Tensor& out) {
  if (a.dim() != rank || b.dim() != rank || a.size(-1) != b.size(-2) || a.numel() == 0 ||
      b.numel() == 0 || (rank == 3 && a.size(0) != b.size(0))) {
    return false;
  }
  // The kernel's factors are doubles, which hold neither complex numbers nor every integer.
  const bool scaled = !alpha.equal(1) || !(beta.equal(0) || beta.equal(1));
  if (alpha.isComplex() || beta.isComplex() || alpha.equal(0) || a.scalar_type() == at::kBool ||
      (scaled && !a.is_floating_point() && !a.is_complex())) {
    return false;
  }
  at::DimVector shape(a.sizes());
  shape.back() = b.size(-1);
  if (a.dtype() != b.dtype() || a.dtype() != out.dtype() || !Apart(out, a) || !Apart(out, b)) {
    return false;
  }
  if (bias.defined() &&
      (bias.dtype() != out.dtype() || !at::is_expandable_to(bias.sizes(), shape) ||
       !(Apart(out, bias) || (bias.is_set_to(out) && out.sizes().equals(shape))))) {
    return false;
  }
  if (out.numel() == 0 && !out.is_alias_of(a) && !out.is_alias_of(b)) out.resize_(shape);
  if (!out.sizes().equals(shape) || !Writable(out)) {
    return false;
  }
  KernelCall call(out.device());
  const bool adds = bias.defined() && !beta.equal(0);
  return call.Run(&TenonKernels::matmul,
                  {.out = AsBatch(call, call.Out(out), out, shape),
                   .a = AsBatch(call, call.In(a), a, a.sizes()),
                   .b = AsBatch(call, call.In(b), b, b.sizes()),
                   .bias = adds ? AsBatch(call, call.In(bias), bias, shape) : nullptr,
                   .alpha = alpha.toDouble(),
                   .beta = adds ? beta.toDouble() : 0});
}

template <int rank>
bool Product(const Tensor& a, const Tensor& b, const Tensor& out) {
  return Multiply<rank>(Tensor(), a, b, 0, 1, out);
}

const AdapterTable kMatmul(TENON_KERNEL(matmul), {
                                                     {"mm.out", Typed(Product<2>)},
                                                     {"bmm.out", Typed(Product<3>)},
                                                     {"addmm.out", Typed(Multiply<2>)},
                                                     {"baddbmm.out", Typed(Multiply<3>)},
                                                 });

}  // namespace
}  // namespace tenon
