// The common losses, and the softmax calls that the table's adapters leave.
#include <ATen/ExpandUtils.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/core/IListRef.h>
#include <ATen/core/Reduction.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/_log_softmax_backward_data_ops.h>
#include <ATen/ops/_softmax_backward_data_ops.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/nll_loss_backward_ops.h>
#include <ATen/ops/nll_loss_forward_ops.h>

#include <algorithm>

#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

// A loss of `x` and `target`, with a number `limit` and a `weight` for each element.
struct Loss {
  bool IsValid() const {
    return Is(self, kFloats) && Is(target, kFloats) &&
           at::are_expandable(self.sizes(), target.sizes()) && reduction >= 0 &&
           reduction < at::Reduction::END &&
           (!weight.defined() ||
            (weight.dtype() == self.dtype() && at::is_expandable_to(weight.sizes(), self.sizes())));
  }
  Integers Shape() const { return at::infer_size(self.sizes(), target.sizes()); }
  Tensor NewElements() const {
    return self.sizes() == Shape() ? at::empty_like(self) : self.new_empty(Shape());
  }
  Operands Named() const {
    const double count = reduction == at::Reduction::Mean ? c10::multiply_integers(Shape()) : 1;
    return {In("x", self), In("target", target), InOr("weight", ViewOf(weight), 1),
            Number("limit", limit), Number("count", count)};
  }

  Maybe Value(
      std::string_view formula, const std::function<void(Call&)>& check = [](Call&) {}) const {
    if (!IsValid() || target.dtype() != self.dtype()) return {};
    const Tensor out = reduction == at::Reduction::None ? NewElements() : self.new_empty({});
    return Made(out, [&](Call& call) {
      check(call);
      Operands operands = Named();
      if (reduction == at::Reduction::None)
        return Compute(call, Wide(self), ViewOf(out), formula, operands);
      operands.push_back(Ref("out", out));
      const Dims shape = DimsOf(Shape());
      Reduce(call, Wide(self), shape, Dims(shape.size(), 1),
             {Reducer::kSum, formula, "put(out, 0, total / count);"}, operands);
    });
  }

  bool Slope(std::string_view formula, const Tensor& grad, const Tensor& out) const {
    if (!IsValid() || !IsIn(grad.scalar_type(), kFloats) ||
        !at::is_expandable_to(grad.sizes(), Shape()) || out.dtype() != self.dtype() ||
        !Writable(out, {grad, self, target, weight})) {
      return false;
    }
    // ATen gives these an out= argument of the input's shape, even if the target is larger.
    out.resize_(Shape());
    return Run({out}, [&](Call& call) {
      Operands operands = Named();
      operands.push_back(In("grad", grad));
      Compute(call, std::max(Wide(self), Wide(target)), ViewOf(out),
              std::string("grad / count * (").append(formula).append(")"), operands);
    });
  }
  Maybe Slope(std::string_view formula, const Tensor& grad) const {
    const Tensor out = IsValid() ? NewElements() : Tensor();
    return out.defined() && Slope(formula, grad, out) ? Maybe(out) : std::nullopt;
  }

  Tensor self, target;
  int64_t reduction;
  double limit = 0;
  Tensor weight;
};

// A float32 target is common beside 16-bit predictions, and ATen promotes them for these two.
Loss Promoted(const Tensor& self, const Tensor& target, int64_t reduction, double limit = 0) {
  if (!Is(self, kFloats) || !Is(target, kFloats)) return {self, target, reduction, limit};
  const ScalarType common = at::native::result_type({self, target});
  return {self.to(common), target.to(common), reduction, limit};
}

Maybe Squared(const Tensor& self, const Tensor& target, int64_t reduction) {
  return Promoted(self, target, reduction).Value("(x - target) * (x - target)");
}
Maybe SquaredBackward(const Tensor& grad, const Tensor& self, const Tensor& target,
                      int64_t reduction) {
  return Loss{self, target, reduction}.Slope("2 * (x - target)", grad);
}

Maybe SmoothL1(const Tensor& self, const Tensor& target, int64_t reduction, double beta) {
  if (!(beta >= 0)) return {};
  return Promoted(self, target, reduction, beta)
      .Value(
          "fabs(x - target) < limit ? (x - target) * (x - target) / (2 * limit) : fabs(x - target) "
          "- limit / 2");
}
bool SmoothL1Backward(const Tensor& grad, const Tensor& self, const Tensor& target,
                      int64_t reduction, double beta, const Tensor& out) {
  return Loss{self, target, reduction, beta}.Slope(
      "fabs(x - target) >= limit ? sign_of(x - target) : (x - target) / limit", grad, out);
}

Maybe Huber(const Tensor& self, const Tensor& target, int64_t reduction, double delta) {
  if (!(delta > 0)) return {};
  return Loss{self, target, reduction, delta}.Value(
      "fabs(x - target) < limit ? (x - target) * (x - target) / 2 : limit * (fabs(x - target) - "
      "limit / 2)");
}
bool HuberBackward(const Tensor& grad, const Tensor& self, const Tensor& target, int64_t reduction,
                   double delta, const Tensor& out) {
  return Loss{self, target, reduction, delta}.Slope("minimum(maximum(x - target, -limit), limit)",
                                                    grad, out);
}

Maybe BinaryEntropy(const Tensor& self, const Tensor& target, const Tensor& weight,
                    int64_t reduction) {
  if (!Alike(self, target)) return {};
  return Loss{self, target, reduction, 0, weight}.Value(
      "weight * ((target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100))",
      [&](Call& call) {
        Map(call, Wide(self), DimsOf(self.sizes()),
            {"if (!(x >= 0 && x <= 1 && y >= 0 && y <= 1)) report(fault, 0, 0);"},
            {In("x", self), In("y", target),
             Fault(call, TENON_INVALID,
                   "all elements of input and target should be between 0 and 1")});
      });
}
Maybe BinaryEntropyBackward(const Tensor& grad, const Tensor& self, const Tensor& target,
                            const Tensor& weight, int64_t reduction) {
  if (!Alike(self, target)) return {};
  return Loss{self, target, reduction, 0, weight}.Slope(
      "weight * (x - target) / maximum((1 - x) * x, R(1e-12))", grad);
}

// ---- The negative log likelihood of one row, or of images, as that of a matrix

bool HasClasses(const Tensor& self, const Tensor& target) {
  if (!Is(self, kFloats) || self.numel() == 0 || target.dtype() != at::kLong) return false;
  if (self.dim() == 1) return target.dim() == 0;
  return self.dim() == 4 && target.sizes().equals({self.size(0), self.size(2), self.size(3)});
}

Tensor Rows(const Tensor& self) {
  return self.dim() == 1 ? self.unsqueeze(0) : self.movedim(1, -1).reshape({-1, self.size(1)});
}

template <int rank>
std::optional<Two> Likelihood(const Tensor& self, const Tensor& target, const Tensor& weight,
                              int64_t reduction, int64_t ignored) {
  if (self.dim() != rank || !HasClasses(self, target)) return {};
  const bool each = reduction == at::Reduction::None;
  // For one row, ATen gives the total weight even with no reduction.
  auto [loss, total] = at::_ops::nll_loss_forward::call(
      Rows(self), target.reshape(-1), weight,
      each && rank == 1 ? int64_t{at::Reduction::Sum} : reduction, ignored);
  return Two(each ? loss.view(target.sizes()) : loss, total);
}

template <int rank>
Maybe LikelihoodBackward(const Tensor& grad, const Tensor& self, const Tensor& target,
                         const Tensor& weight, int64_t reduction, int64_t ignored,
                         const Tensor& total) {
  const bool each = reduction == at::Reduction::None;
  if (self.dim() != rank || !HasClasses(self, target) || (each && grad.sizes() != target.sizes()))
    return {};
  // Only the shape of the input matters.
  const Tensor like = self.new_empty({}).expand({target.numel(), self.size(rank == 1 ? 0 : 1)});
  const Tensor rows = at::_ops::nll_loss_backward::call(
      each ? grad.reshape(-1) : grad, like, target.reshape(-1), weight, reduction, ignored, total);
  return rank == 1 ? rows.view(-1) : rows.unflatten(0, target.sizes()).movedim(-1, 1).contiguous();
}

// ---- Softmax of no elements or no dimensions, or into float32

template <bool logarithm>
Maybe OtherSoftmax(const Tensor& self, int64_t dim, bool half_to_float) {
  if (!Is(self, kFloats) || (half_to_float && self.dtype() != at::kHalf) ||
      (self.dim() > 0 && self.numel() > 0 && !half_to_float))
    return {};
  dim = at::maybe_wrap_dim(dim, self.dim());
  const Tensor wide = half_to_float ? self.to(at::kFloat) : self,
               line = self.dim() == 0 ? wide.unsqueeze(0) : wide;
  if (self.numel() == 0) return wide.new_empty(self.sizes());
  return (logarithm ? line.log_softmax(dim) : line.softmax(dim)).view(self.sizes());
}

template <auto backward>
Maybe OtherSoftmaxBackward(const Tensor& grad, const Tensor& result, int64_t dim,
                           ScalarType dtype) {
  const bool narrows = grad.dtype() == at::kFloat && dtype == at::kHalf;
  if (!Is(grad, kFloats) || !Alike(grad, result) ||
      (grad.dim() > 0 && grad.numel() > 0 && !narrows))
    return {};
  dim = at::maybe_wrap_dim(dim, grad.dim());
  const auto line = [](const Tensor& x) { return x.dim() == 0 ? x.unsqueeze(0) : x; };
  const Tensor wide = grad.numel() == 0
                          ? grad.new_empty(grad.sizes())
                          : backward(line(grad), line(result), dim, grad.scalar_type());
  return wide.view(grad.sizes()).to(narrows ? dtype : grad.scalar_type());
}

const PortableTable kLosses(
    "Losses", {
                  {"mse_loss", Typed(Squared)},
                  {"mse_loss_backward", Typed(SquaredBackward)},
                  {"smooth_l1_loss", Typed(SmoothL1)},
                  {"smooth_l1_loss_backward.grad_input", Typed(SmoothL1Backward)},
                  {"huber_loss", Typed(Huber)},
                  {"huber_loss_backward.out", Typed(HuberBackward)},
                  {"binary_cross_entropy", Typed(BinaryEntropy)},
                  {"binary_cross_entropy_backward", Typed(BinaryEntropyBackward)},
                  {"nll_loss_forward", Typed(Likelihood<1>)},
                  {"nll_loss_backward", Typed(LikelihoodBackward<1>)},
                  {"nll_loss2d_forward", Typed(Likelihood<4>)},
                  {"nll_loss2d_backward", Typed(LikelihoodBackward<4>)},
                  {"_softmax", Typed(OtherSoftmax<false>)},
                  {"_log_softmax", Typed(OtherSoftmax<true>)},
                  {"_softmax_backward_data",
                   Typed(OtherSoftmaxBackward<at::_ops::_softmax_backward_data::call>)},
                  {"_log_softmax_backward_data",
                   Typed(OtherSoftmaxBackward<at::_ops::_log_softmax_backward_data::call>)},
              });

}  // namespace
}  // namespace tenon::portable
