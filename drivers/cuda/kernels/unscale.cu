#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/multi_tensor.cuh"

namespace tenon::cuda {
namespace {

template <typename T>
struct Rescale {
  TENON_INLINE void operator()(const Parameter& parameter, int64_t first, int64_t end,
                               int jump) const {
    const T scale = inverse_scale.Get<float>();
    bool finite = true;
    for (; first < end; first += jump) {
      Pack<T> grad = parameter[kGrad].Read<T>(first, end);
      TENON_LANES(i, T) {
        finite = finite && (first + i >= end || std::isfinite(grad[i]));
        grad[i] *= scale;
      }
      parameter[kGrad].Write(first, end, grad);
    }
    if (!finite) found_inf.Put(0, 1.0F);
  }

  StridedSpan inverse_scale, found_inf;
};

}  // namespace

bool Unscale(Call& call, const TenonUnscale& args) {
  if (!AllFloating(args.grads, args.count)) return false;
  std::vector<Parameter> parameters;
  parameters.reserve(args.count);
  for (int i = 0; i < args.count; ++i) parameters.push_back(ParameterOf(call, {args.grads[i]}));
  const StridedSpan scale = StridedSpan::Of(args.inverse_scale),
                    found = StridedSpan::Of(args.found_inf);
  UpdateParameters<float>(call, parameters, Rescale<float>{scale, found});
  UpdateParameters<double>(call, parameters, Rescale<double>{scale, found});
  return true;
}

}  // namespace tenon::cuda
