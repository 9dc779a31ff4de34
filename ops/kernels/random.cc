// Random fills, each element of which takes its own position of the generator.
#include <cmath>

#include "device/generator.h"
#include "ops/kernels/common.h"

namespace tenon {
namespace {

using MaybeGenerator = const std::optional<at::Generator>&;

bool Draw(int distribution, Dtypes dtypes, const Tensor& self, double a, double b,
          MaybeGenerator generator) {
  const ScalarType dtype = self.scalar_type();
  if (!IsIn(dtype, dtypes) || !Writable(self)) return false;
  const RandomState state = DrawPositions(generator, self.device().index(), self.numel());
  KernelCall call(self.device());
  return self.numel() == 0 || call.Run(&TenonKernels::random, {.distribution = distribution,
                                                               .out = call.Out(self),
                                                               .a = a,
                                                               .b = b,
                                                               .seed = state.seed,
                                                               .offset = state.offset});
}

bool Uniform(const Tensor& self, double low, double high, MaybeGenerator generator) {
  const auto fits = [&](double value) {
    return std::isfinite(value) && Fits(value, self.scalar_type());
  };
  return low <= high && fits(low) && fits(high) && fits(high - low) &&
         Draw(TENON_UNIFORM, kFloats, self, low, high, generator);
}

bool Normal(const Tensor& self, double mean, double deviation, MaybeGenerator generator) {
  return deviation >= 0 && Draw(TENON_NORMAL, kFloats, self, mean, deviation, generator);
}

bool Bernoulli(const Tensor& self, double p, MaybeGenerator generator) {
  return 0 <= p && p <= 1 && Draw(TENON_BERNOULLI, kReals, self, p, 0, generator);
}

const AdapterTable kRandom(TENON_KERNEL(random), {
                                                     {"uniform_", Typed(Uniform)},
                                                     {"normal_", Typed(Normal)},
                                                     {"bernoulli_.float", Typed(Bernoulli)},
                                                 });

}  // namespace
}  // namespace tenon
