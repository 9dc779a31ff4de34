// Products of vectors, products with nothing to add up, and transposed convolutions.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/empty_like.h>

#include <array>

#include "ops/kernels/convolution.h"
#include "ops/portable/common.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {
namespace {

Maybe Dot(const Tensor& self, const Tensor& other) {
  if (!Is(self, kOrdered) || self.dim() != 1 || !Alike(self, other)) return {};
  const Tensor out = self.new_empty({});
  return Made(out, [&](Call& call) {
    Reduce(call, Wide(self), {self.numel()}, {1}, {Reducer::kSum, "x * y"},
           {In("x", self), In("y", other), Ref("out", out)});
  });
}

Maybe Cross(const Tensor& self, const Tensor& other, int64_t dim) {
  if (!Is(self, kFloats) || !Is(other, kFloats) || other.dtype() != self.dtype() ||
      self.dim() == 0 || other.dim() != self.dim() || self.size(dim) != 3 || other.size(dim) != 3 ||
      !at::are_expandable(self.sizes(), other.sizes())) {
    return {};
  }
  dim = at::maybe_wrap_dim(dim, self.dim());
  const Tensor out = self.new_empty(at::infer_size(self.sizes(), other.sizes()));
  return Made(out, [&](Call& call) {
    Compute(call, Wide(self), ViewOf(out),
            "get(a, (i + 1) % 3 * da) * get(b, (i + 2) % 3 * db) - get(a, (i + 2) % 3 * da) * "
            "get(b, (i + 1) % 3 * db)",
            {Ref("a", Starts(ViewOf(self), dim)), Ref("b", Starts(ViewOf(other), dim)),
             Coordinate("i", DimsOf(out.sizes()), dim), Long("da", self.stride(dim)),
             Long("db", other.stride(dim))});
  });
}

Maybe Trace(const Tensor& self) {
  return Is(self, kNumbers) && self.dim() == 2 ? Maybe(self.diagonal().sum()) : std::nullopt;
}

bool AddsTo(const Tensor& bias, const Tensor& like, at::IntArrayRef shape) {
  return Is(like, kNumbers) && bias.dtype() == like.dtype() &&
         at::is_expandable_to(bias.sizes(), shape);
}

Maybe AddMatrixVector(const Tensor& bias, const Tensor& a, const Tensor& x, const Scalar& beta,
                      const Scalar& alpha) {
  if (a.dim() != 2 || x.dim() != 1 || a.size(1) != x.size(0) || x.dtype() != a.dtype() ||
      !AddsTo(bias, a, a.size(0)))
    return {};
  const at::NoTF32Guard as_on_cuda;
  return bias.unsqueeze(-1).addmm(a, x.unsqueeze(1), beta, alpha).view(-1);
}

Maybe AddOuter(const Tensor& bias, const Tensor& x, const Tensor& y, const Scalar& beta,
               const Scalar& alpha) {
  if (x.dim() != 1 || y.dim() != 1 || !x.is_floating_point() || y.dtype() != x.dtype() ||
      beta.isBoolean() || alpha.isBoolean() || !AddsTo(bias, x, {x.size(0), y.size(0)})) {
    return {};
  }
  const Integers shape = {x.size(0), y.size(0)};
  const Tensor out = bias.sizes() == shape ? at::empty_like(bias) : x.new_empty(shape);
  return Made(out, [&](Call& call) {
    Compute(call, Wide(x), ViewOf(out), "(beta == 0 ? 0 : beta * bias) + alpha * x * y",
            {In("bias", bias), In("x", x.unsqueeze(1)), In("y", y), Number("beta", beta),
             Number("alpha", alpha)});
  });
}

// The batch joins the dimension that is summed over.
Maybe AddBatch(const Tensor& bias, const Tensor& a, const Tensor& b, const Scalar& beta,
               const Scalar& alpha) {
  if (a.dim() != 3 || b.dim() != 3 || a.size(0) != b.size(0) || a.size(2) != b.size(1) ||
      b.dtype() != a.dtype() || !AddsTo(bias, a, {a.size(1), b.size(2)})) {
    return {};
  }
  return bias.addmm(a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta, alpha);
}

// An expert of a mixture may get no tokens.
template <int rank>
bool AddNothing(const Tensor& bias, const Tensor& a, const Tensor& b, const Scalar& beta,
                const Scalar& alpha, const Tensor& out) {
  if ((a.numel() > 0 && b.numel() > 0 && !alpha.equal(0)) || a.dim() != rank || b.dim() != rank ||
      a.size(-1) != b.size(-2) || (rank == 3 && a.size(0) != b.size(0)) || b.dtype() != a.dtype() ||
      out.dtype() != a.dtype() || !Is(a, kNumbers)) {
    return false;
  }
  at::DimVector shape(a.sizes());
  shape.back() = b.size(-1);
  const bool adds = bias.defined() && !beta.equal(0);
  if ((bias.defined() && !AddsTo(bias, a, shape)) ||
      (out.numel() > 0 && !out.sizes().equals(shape)) ||
      (adds && !beta.equal(1) && !(a.is_floating_point() && Fits(beta, a.scalar_type())))) {
    return false;
  }
  const Tensor scaled = adds ? bias.mul(beta.equal(1) ? Scalar(1) : beta) : Tensor();
  out.resize_(shape);
  return (adds ? out.copy_(scaled) : out.zero_()).defined();
}

template <int rank>
bool Nothing(const Tensor& a, const Tensor& b, const Tensor& out) {
  return AddNothing<rank>({}, a, b, 0, 1, out);
}

// ---- Convolutions that the table's adapters leave. A transposed one is the gradient of another.

Maybe OtherConvolution(const Tensor& input, const Tensor& weight, const Tensor& bias,
                       const Integers& stride, const Integers& padding, const Integers& dilation,
                       bool transposed, const Integers& extra, int64_t groups) {
  ConvolutionShape shape{stride, padding, dilation, groups};
  if (!shape.Resolve(input, weight, transposed, extra) || shape.suits_table ||
      !IsAbsentOr(bias, shape.shape[1], input.scalar_type()))
    return {};
  const Tensor out = NewTensor(input, shape.shape, shape.format);
  KernelCall described(input.device());
  TenonConvolution args = shape.Describe(described, input, weight);
  args.bias = described.In(bias);
  args.out = described.In(transposed ? input : out);
  args.grad_in = described.In(out);
  return Made(out, [&](Call& call) {
    DeclineUnless(described.describable());
    (transposed ? TransposedConvolution : Convolution)(call, args);
  });
}

std::optional<Three> OtherConvolutionBackward(const Tensor& grad, const Tensor& input,
                                              const Tensor& weight,
                                              const std::optional<Integers>& /*bias_sizes*/,
                                              const Integers& stride, const Integers& padding,
                                              const Integers& dilation, bool transposed,
                                              const Integers& extra, int64_t groups,
                                              std::array<bool, 3> wanted) {
  ConvolutionShape shape{stride, padding, dilation, groups};
  if (!shape.Resolve(input, weight, transposed, extra) || shape.suits_table || !grad.defined() ||
      !IsAbsentOr(grad, shape.shape, input.scalar_type())) {
    return {};
  }
  const Tensor of_input = NewIf(wanted[0], input, shape.format),
               of_weight = NewIf(wanted[1], weight, shape.format);
  KernelCall described(input.device());
  TenonConvolution args = shape.Describe(described, transposed ? grad : input, weight),
                   forward = args;
  args.out = described.In(transposed ? input : grad);
  args.grad_weight = described.In(of_weight);
  (transposed ? forward.out : args.grad_in) = described.In(of_input);
  const bool ran = Run({of_input, of_weight}, [&](Call& call) {
    DeclineUnless(described.describable());
    if (forward.out != nullptr) Convolution(call, forward);
    ConvolutionBackward(call, args);
  });
  if (!ran) return {};
  Integers others = {0};
  for (int64_t d = 2; d < grad.dim(); ++d) others.push_back(d);
  return Three(of_input, of_weight, wanted[2] ? grad.sum(others) : Tensor());
}

const PortableTable kProducts("Products",
                              {
                                  {"dot", Typed(Dot)},
                                  {"vdot", Typed(Dot)},
                                  {"linalg_cross", Typed(Cross)},
                                  {"trace", Typed(Trace)},
                                  {"addmv", Typed(AddMatrixVector)},
                                  {"addr", Typed(AddOuter)},
                                  {"addbmm", Typed(AddBatch)},
                                  {"mm.out", Typed(Nothing<2>)},
                                  {"bmm.out", Typed(Nothing<3>)},
                                  {"addmm.out", Typed(AddNothing<2>)},
                                  {"baddbmm.out", Typed(AddNothing<3>)},
                                  {"convolution", Typed(OtherConvolution)},
                                  {"convolution_backward", Typed(OtherConvolutionBackward)},
                              });

}  // namespace
}  // namespace tenon::portable
