#include <numeric>

#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {
namespace {

// Which elements of a convolution meet. Tensors are taken as dense.
class Window {
 public:
  Window(const TenonConvolution& args, const View& out, const View& in, const View& weight)
      : out_(out.shape), in_(in.shape), weight_(weight.shape), groups_(args.groups) {
    const int dims = std::ssize(in_) - 2;
    Require(1 <= dims && dims <= 3 && out_.size() == in_.size() && weight_.size() == in_.size() &&
                out_[0] == in_[0] && out_[1] == weight_[0] && in_[1] == weight_[1] * groups_ &&
                groups_ > 0 && out_[1] % groups_ == 0,
            "A convolution's shapes do not fit.");
    for (int dim = 0; dim < dims; ++dim) {
      std::vector<Tap> longer;
      for (const Tap& tap : taps_) {
        for (int64_t o = 0; o < out_[dim + 2]; ++o) {
          for (int64_t w = 0; w < weight_[dim + 2]; ++w) {
            const int64_t i = o * args.stride[dim] + w * args.dilation[dim] - args.padding[dim];
            if (i < 0 || i >= in_[dim + 2]) continue;
            longer.push_back({tap.out * out_[dim + 2] + o, tap.in * in_[dim + 2] + i,
                              tap.weight * weight_[dim + 2] + w});
          }
        }
      }
      taps_ = std::move(longer);
    }
  }

  // The output channel of an element of `out`.
  int64_t Channel(int64_t element) const { return element / Area(out_) % out_[1]; }

  // Calls visit(out, in, weight) with the element numbers of every product.
  template <typename Visit>
  void ForEach(const Visit& visit) const {
    for (int64_t plane = 0; plane < out_[0] * out_[1]; ++plane) {
      const int64_t batch = plane / out_[1], o = plane % out_[1];
      for (int64_t c = 0; c < weight_[1]; ++c) {
        const int64_t channel = o / (out_[1] / groups_) * weight_[1] + c;
        const Tap first = {plane * Area(out_), (batch * in_[1] + channel) * Area(in_),
                           (o * weight_[1] + c) * Area(weight_)};
        for (const Tap& tap : taps_) {
          visit(first.out + tap.out, first.in + tap.in, first.weight + tap.weight);
        }
      }
    }
  }

 private:
  struct Tap {
    int64_t out, in, weight;
  };
  static int64_t Area(const Dims& shape) {
    return std::accumulate(shape.begin() + 2, shape.end(), int64_t{1}, std::multiplies());
  }

  Dims out_, in_, weight_;
  int64_t groups_;
  std::vector<Tap> taps_ = {{0, 0, 0}};  // Within one plane of each tensor.
};

}  // namespace

TenonStatus Convolution(TenonContext* context, const TenonLaunch* launch,
                        const TenonConvolution* args) {
  Kernel kernel(context, launch);
  const View out = kernel.Out(args->out), in = kernel.In(args->in),
             weight = kernel.In(args->weight);
  if (!IsFloating(in.dtype)) return TENON_DECLINED;
  const Window window(*args, out, in, weight);
  const View bias = kernel.In(args->bias, {out.shape[1]});
  return kernel.Run([=] {
    const std::vector<double> x = in.Read(), w = weight.Read(), b = bias.Read();
    std::vector<double> y(out.count());
    for (int64_t i = 0; bias && i < std::ssize(y); ++i) y[i] = b[window.Channel(i)];
    window.ForEach([&](int64_t o, int64_t i, int64_t k) { y[o] += x[i] * w[k]; });
    out.Write(y);
  });
}

TenonStatus ConvolutionBackward(TenonContext* context, const TenonLaunch* launch,
                                const TenonConvolution* args) {
  Kernel kernel(context, launch);
  const View out = kernel.In(args->out), in = kernel.In(args->in), weight = kernel.In(args->weight);
  if (!IsFloating(in.dtype)) return TENON_DECLINED;
  const Window window(*args, out, in, weight);
  const View grad_in = kernel.Out(args->grad_in, in.shape);
  const View grad_weight = kernel.Out(args->grad_weight, weight.shape);
  const View grad_bias = kernel.Out(args->grad_bias, {out.shape[1]});
  return kernel.Run([=] {
    const std::vector<double> x = in.Read(), w = weight.Read(), dy = out.Read();
    std::vector<double> dx(x.size()), dw(w.size()), db(out.shape[1]);
    for (int64_t i = 0; i < std::ssize(dy); ++i) db[window.Channel(i)] += dy[i];
    window.ForEach([&](int64_t o, int64_t i, int64_t k) {
      dx[i] += dy[o] * w[k];
      dw[k] += dy[o] * x[i];
    });
    grad_in.Write(dx);
    grad_weight.Write(dw);
    grad_bias.Write(db);
  });
}

}  // namespace tenon::sim
