// Kernels that are sums of products: matmul, convolution and attention.
#include <cmath>
#include <limits>
#include <numeric>

#include "drivers/sim/kernels/kernels.h"

namespace tenon::sim {
namespace {

// to += scale * from
template <typename T>
void AddScaled(T* to, T scale, const T* from, int64_t length) {
#pragma omp simd
  for (int64_t i = 0; i < length; ++i) to[i] = Add(to[i], Multiply(scale, from[i]));
}

double Dot(const double* x, const double* y, int64_t length) {
  return std::inner_product(x, x + length, y, 0.0);
}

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
  static int64_t Area(const Shape& shape) {
    return std::accumulate(shape.begin() + 2, shape.end(), int64_t{1}, std::multiplies());
  }

  Shape out_, in_, weight_;
  int64_t groups_;
  std::vector<Tap> taps_ = {{0, 0, 0}};  // Within one plane of each tensor.
};

// What attention's two kernels share. A row is one query of one head.
struct Heads {
  Heads(Kernel& kernel, const TenonAttention& args)
      : query(kernel.In(args.query)),
        key(kernel.In(args.key)),
        value(kernel.In(args.value)),
        scale(args.scale),
        causal(args.causal != 0) {
    const Shape &q = query.shape, &k = key.shape, &v = value.shape;
    Require(q.size() == 4 && k.size() == 4 && v.size() == 4 && q[0] == k[0] && k[1] > 0 &&
                q[1] % k[1] == 0 && q[3] == k[3] && std::equal(k.begin(), k.end() - 1, v.begin()),
            "Attention's shapes do not fit.");
    rows = q[0] * q[1] * q[2], keys = k[2], depth = q[3], value_depth = v[3];
    mask = kernel.In(args.mask, RowsOf({keys}));
  }

  Shape RowsOf(const Shape& tail) const {
    Shape shape(query.shape.begin(), query.shape.end() - 1);
    shape.insert(shape.end(), tail.begin(), tail.end());
    return shape;
  }
  int64_t FirstKey(int64_t row) const {
    return row / query.shape[2] / (query.shape[1] / key.shape[1]) * keys;
  }
  // The row's masked scores for the keys that it sees.
  std::vector<double> Scores(int64_t row, const std::vector<double>& q,
                             const std::vector<double>& k) const {
    const int64_t seen = causal ? std::min(keys, row % query.shape[2] + 1) : keys;
    std::vector<double> scores =
        mask ? mask.Read<double>(row * keys, seen) : std::vector<double>(seen);
    for (int64_t s = 0; s < seen; ++s) {
      scores[s] +=
          scale * Dot(q.data() + row * depth, k.data() + (FirstKey(row) + s) * depth, depth);
    }
    return scores;
  }

  View query, key, value, mask;
  double scale;
  bool causal;
  int64_t rows, keys, depth, value_depth;
};

}  // namespace

TenonStatus Matmul(TenonContext* context, const TenonLaunch* launch, const TenonMatmul* args) {
  Kernel kernel(context, launch);
  const View out = kernel.Out(args->out), bias = kernel.In(args->bias, out.shape);
  Require(out.shape.size() == 3 && args->a->rank == 3, "A matmul takes batches of matrices.");
  const int64_t batches = out.shape[0], m = out.shape[1], n = out.shape[2], k = args->a->shape[2];
  const View a = kernel.In(args->a, {batches, m, k}), b = kernel.In(args->b, {batches, k, n});
  return kernel.Run([=, alpha = args->alpha, beta = args->beta] {
    WithComputeType(a.dtype, [&]<typename T>(T) {
      for (int64_t batch = 0; batch < batches; ++batch) {
        const std::vector<T> right = b.Read<T>(batch * k * n, k * n);
        for (int64_t row = batch * m; row < (batch + 1) * m; ++row) {
          const std::vector<T> left = a.Read<T>(row * k, k);
          std::vector<T> sums(n);
          for (int64_t i = 0; i < k; ++i) AddScaled(sums.data(), left[i], &right[i * n], n);
          if (alpha != 1) {
            for (T& sum : sums) sum = Multiply(static_cast<T>(alpha), sum);
          }
          if (bias && beta != 0)
            AddScaled(sums.data(), static_cast<T>(beta), bias.Read<T>(row * n, n).data(), n);
          out.Write(sums, row * n);
        }
      }
    });
  });
}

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

TenonStatus Attention(TenonContext* context, const TenonLaunch* launch,
                      const TenonAttention* args) {
  Kernel kernel(context, launch);
  const Heads heads(kernel, *args);
  const int64_t depth = heads.value_depth;
  const View out = kernel.Out(args->out, heads.RowsOf({depth}));
  const View logsumexp = kernel.Out(args->logsumexp, heads.RowsOf({}));
  return kernel.Run([=] {
    constexpr double kMasked = -std::numeric_limits<double>::infinity();
    const std::vector<double> q = heads.query.Read(), k = heads.key.Read(), v = heads.value.Read();
    std::vector<double> result(heads.rows * depth), logs(heads.rows);
    for (int64_t row = 0; row < heads.rows; ++row) {
      std::vector<double> scores = heads.Scores(row, q, k);
      const double largest =
          std::accumulate(scores.begin(), scores.end(), kMasked, Maximum<double>);
      if (largest == kMasked) continue;
      double sum = 0;
      for (double& score : scores) sum += score = std::exp(score - largest);
      logs[row] = largest + std::log(sum);
      for (int64_t s = 0; s < std::ssize(scores); ++s) {
        AddScaled(&result[row * depth], scores[s] / sum, &v[(heads.FirstKey(row) + s) * depth],
                  depth);
      }
    }
    out.Write(result);
    logsumexp.Write(logs);
  });
}

TenonStatus AttentionBackward(TenonContext* context, const TenonLaunch* launch,
                              const TenonAttention* args) {
  Kernel kernel(context, launch);
  const Heads heads(kernel, *args);
  const int64_t depth = heads.depth, width = heads.value_depth;
  const View out = kernel.In(args->out, heads.RowsOf({width}));
  const View grad_out = kernel.In(args->grad_out, out.shape);
  const View logsumexp = kernel.In(args->logsumexp, heads.RowsOf({}));
  const View grad_query = kernel.Out(args->grad_query, heads.query.shape);
  const View grad_key = kernel.Out(args->grad_key, heads.key.shape);
  const View grad_value = kernel.Out(args->grad_value, heads.value.shape);
  return kernel.Run([=] {
    const std::vector<double> q = heads.query.Read(), k = heads.key.Read(), v = heads.value.Read();
    const std::vector<double> y = out.Read(), dy = grad_out.Read(), logs = logsumexp.Read();
    std::vector<double> dq(q.size()), dk(k.size()), dv(v.size());
    for (int64_t row = 0; row < heads.rows; ++row) {
      const std::vector<double> scores = heads.Scores(row, q, k);
      const double* grad = &dy[row * width];
      const double along_result = Dot(grad, &y[row * width], width);
      for (int64_t s = 0; s < std::ssize(scores); ++s) {
        const int64_t key = heads.FirstKey(row) + s;
        const double share = std::exp(scores[s] - logs[row]);
        const double slope =
            heads.scale * share * (Dot(grad, &v[key * width], width) - along_result);
        AddScaled(&dv[key * width], share, grad, width);
        AddScaled(&dq[row * depth], slope, &k[key * depth], depth);
        AddScaled(&dk[key * depth], slope, &q[row * depth], depth);
      }
    }
    grad_query.Write(dq);
    grad_key.Write(dk);
    grad_value.Write(dv);
  });
}

}  // namespace tenon::sim
