#include <cmath>
#include <span>

#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {

TenonStatus Unscale(TenonContext* context, const TenonLaunch* launch, const TenonUnscale* args) {
  Kernel kernel(context, launch);
  std::vector<View> grads;
  for (const TenonTensor* grad : std::span(args->grads, args->count)) {
    if (!IsFloating(grad->dtype)) return TENON_DECLINED;
    grads.push_back(kernel.Out(grad));
  }
  const View inverse_scale = OneElement(kernel.In(args->inverse_scale));
  const View found_inf = OneElement(kernel.Out(args->found_inf));
  return kernel.Run([=] {
    const double scale = inverse_scale.Read()[0];
    for (const View& grad : grads) {
      ForEachChunk(grad.count(), [&](int64_t begin, int64_t length) {
        std::vector<double> values = grad.Read<double>(begin, length);
        if (!std::ranges::all_of(values, [](double value) { return std::isfinite(value); })) {
          found_inf.Write(std::vector{1.0});
        }
        for (double& value : values) value *= scale;
        grad.Write(values, begin);
      });
    }
  });
}

}  // namespace tenon::sim
