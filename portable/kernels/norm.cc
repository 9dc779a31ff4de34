#include "portable/general/normalise.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {
namespace {

View Column(const TenonTensor* tensor) { return Unsqueezed(tensor, 1); }
View Row(const TenonTensor* tensor) { return Unsqueezed(tensor, 0); }

}  // namespace

void Norm(Call& call, const TenonNorm& args) {
  const View in = args.in, mean = Column(args.mean), rstd = Column(args.rstd);
  // The result needs the statistics unrounded, though the caller may keep them in 16 bits.
  const auto exact = [&](const View& kept) {
    return !kept || kept.dtype == Wide(in.dtype) ? kept : call.Scratch(kept.shape, Wide(in.dtype));
  };
  const Normalisation norm{in, exact(mean), exact(rstd), Row(args.weight)};
  MeasureAndNormalise(call, norm, args.epsilon, args.out, Row(args.bias));
  if (mean.dtype != norm.mean.dtype) Copy(call, mean, norm.mean);
  if (rstd.dtype != norm.rstd.dtype) Copy(call, rstd, norm.rstd);
}

void NormBackward(Call& call, const TenonNorm& args) {
  NormaliseBackward(call, {args.in, Column(args.mean), Column(args.rstd), Row(args.weight)},
                    args.grad_out, {args.grad_in, Row(args.grad_weight), Row(args.grad_bias)});
}

}  // namespace tenon::portable
