// Batch, group and weight norm. Statistics of a 16-bit input are float32, as on the other routes.
#include <ATen/OpMathType.h>

#include <algorithm>
#include <array>

#include "ops/portable/common.h"
#include "portable/general/normalise.h"

namespace tenon::portable {
namespace {

Tensor NewStatistics(const Tensor& input, at::IntArrayRef shape) {
  return NewTensor(input, shape, at::toOpMathType(input.scalar_type()));
}

// Whether each is absent or a vector of `size`, and all have the input's dtype or all its wide one.
bool ParametersFit(const Tensor& input, int64_t size, std::initializer_list<Tensor> vectors) {
  const auto have = [&](ScalarType dtype) {
    return std::ranges::all_of(vectors,
                               [&](const Tensor& each) { return IsAbsentOr(each, size, dtype); });
  };
  return have(input.scalar_type()) || have(at::toOpMathType(input.scalar_type()));
}

// A vector as a view of `rank` dimensions, along `dim`.
View Along(const Tensor& vector, int dim, int64_t rank) {
  const View line = ViewOf(vector);
  return line ? line.As(With(Dims(rank, 1), dim, line.shape[0]), Dims(rank, line.strides[0]))
              : line;
}

// ---- Batch norm

bool IsBatch(const Tensor& input) {
  return Is(input, kFloats) && input.dim() >= 2 && input.numel() > 0;
}

View RstdOf(Call& call, const Tensor& input, const View& variance, double epsilon) {
  const View rstd = call.Scratch(variance.shape, Wide(input));
  Compute(call, Wide(input), rstd, "1 / sqrt(x + epsilon)",
          {In("x", variance), Number("epsilon", epsilon)});
  return rstd;
}

std::optional<Three> BatchNorm(const Tensor& input, const Tensor& weight, const Tensor& bias,
                               const Tensor& running_mean, const Tensor& running_variance,
                               bool training, double momentum, double epsilon) {
  if (!IsBatch(input) ||
      !ParametersFit(input, input.size(1), {weight, bias, running_mean, running_variance}) ||
      running_mean.defined() != running_variance.defined() ||
      (!training && !running_mean.defined())) {
    return {};
  }
  const Tensor out = NewTensor(input, input.sizes(), input.suggest_memory_format());
  const Tensor mean = NewStatistics(input, {training ? input.size(1) : 0}),
               rstd = NewIf(true, mean);
  const bool tracks = training && running_mean.defined();
  const bool ran = Run(
      {out, mean, rstd, tracks ? running_mean : Tensor(), tracks ? running_variance : Tensor()},
      [&](Call& call) {
        const auto channels = [&](const Tensor& vector) { return Along(vector, 1, input.dim()); };
        const Normalisation norm = {
            ViewOf(input), channels(training ? mean : running_mean),
            training ? channels(rstd) : RstdOf(call, input, channels(running_variance), epsilon),
            channels(weight)};
        const View variance = tracks ? call.Scratch(norm.rstd.shape, Wide(input)) : View();
        if (training) Measure(call, norm, epsilon, variance);
        Normalise(call, norm, ViewOf(out), channels(bias));
        if (!tracks) return;
        const double count = double(input.numel()) / input.size(1);
        Map(call, Wide(input), variance.shape,
            {"put(means, 0, keep * get(means, 0) + momentum * mean); "
             "put(variances, 0, keep * get(variances, 0) + momentum * (variance * unbias));"},
            {Ref("means", channels(running_mean)), Ref("variances", channels(running_variance)),
             In("mean", norm.mean), In("variance", variance), Number("momentum", momentum),
             Number("keep", 1 - momentum), Number("unbias", count / (count - 1))});
      });
  return ran ? std::optional(Three(out, mean, rstd)) : std::nullopt;
}

std::optional<Three> BatchNormUntracked(const Tensor& input, const Tensor& weight,
                                        const Tensor& bias, bool training, double momentum,
                                        double epsilon) {
  return BatchNorm(input, weight, bias, {}, {}, training, momentum, epsilon);
}

std::optional<std::tuple<Tensor, Tensor, Tensor, Tensor>> BatchNormWithUpdate(
    const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& running_mean,
    const Tensor& running_variance, double momentum, double epsilon) {
  const auto three =
      BatchNorm(input, weight, bias, running_mean, running_variance, true, momentum, epsilon);
  if (!three) return {};
  return std::tuple_cat(*three, std::tuple(NewTensor(input, {0}, at::kByte)));
}

std::optional<Three> BatchNormBackward(const Tensor& grad, const Tensor& input,
                                       const Tensor& weight, const Tensor& running_mean,
                                       const Tensor& running_variance, const Tensor& mean,
                                       const Tensor& rstd, bool training, double epsilon,
                                       std::array<bool, 3> wanted) {
  const Tensor &centre = training ? mean : running_mean,
               &spread = training ? rstd : running_variance;
  if (!IsBatch(input) || !Alike(grad, input) || !centre.defined() || !spread.defined() ||
      !ParametersFit(input, input.size(1), {weight}) ||
      !ParametersFit(input, input.size(1), {centre, spread})) {
    return {};
  }
  const auto vector = [&](bool is_wanted) {
    return NewIf(is_wanted, weight.defined() ? weight : centre);
  };
  const Three grads(NewIf(wanted[0], input, input.suggest_memory_format()), vector(wanted[1]),
                    vector(wanted[2]));
  return Made(grads, [&](Call& call) {
    const auto channels = [&](const Tensor& each) { return Along(each, 1, input.dim()); };
    NormaliseBackward(
        call,
        {ViewOf(input), channels(centre),
         training ? channels(spread) : RstdOf(call, input, channels(spread), epsilon),
         channels(weight)},
        ViewOf(grad),
        {ViewOf(std::get<0>(grads)), channels(std::get<1>(grads)), channels(std::get<2>(grads))},
        training);
  });
}

std::optional<Three> BatchNormBackwardWithReserve(
    const Tensor& grad, const Tensor& input, const Tensor& weight, const Tensor& running_mean,
    const Tensor& running_variance, const Tensor& mean, const Tensor& rstd, bool training,
    double epsilon, std::array<bool, 3> wanted, const Tensor& /*reserve*/) {
  return BatchNormBackward(grad, input, weight, running_mean, running_variance, mean, rstd,
                           training, epsilon, wanted);
}

// ---- Group norm, over views [N, groups, channels, ...]

struct Groups {
  bool Fit(const Tensor& weight, const Tensor& bias) const {
    return Is(input, kFloats) && input.dim() >= 2 && input.numel() > 0 && input.size(0) == batch &&
           input.size(1) == channels && input.numel() == batch * channels * area && groups > 0 &&
           channels % groups == 0 && ParametersFit(input, channels, {weight, bias});
  }
  View OfImage(const Tensor& image) const { return Split(ViewOf(image), 1, groups); }
  View OfChannels(const Tensor& vector) const {
    return Split(Along(vector, 1, input.dim()), 1, groups);
  }
  View OfGroups(const Tensor& matrix) const {
    View view = ViewOf(matrix);
    while (view.rank() <= input.dim()) view = Unsqueezed(view, 2);
    return view;
  }

  Tensor input;
  int64_t batch, channels, area, groups;
};

std::optional<Three> GroupNorm(const Tensor& input, const Tensor& weight, const Tensor& bias,
                               int64_t batch, int64_t channels, int64_t area, int64_t groups,
                               double epsilon) {
  const Groups g{input, batch, channels, area, groups};
  if (!g.Fit(weight, bias)) return {};
  const Tensor out = NewIf(true, input, input.suggest_memory_format());
  const Tensor mean = NewStatistics(input, {batch, groups}), rstd = NewIf(true, mean);
  return Made(Three(out, mean, rstd), [&](Call& call) {
    const Normalisation norm = {g.OfImage(input), g.OfGroups(mean), g.OfGroups(rstd),
                                g.OfChannels(weight)};
    MeasureAndNormalise(call, norm, epsilon, g.OfImage(out), g.OfChannels(bias));
  });
}

std::optional<Three> GroupNormBackward(const Tensor& grad, const Tensor& input, const Tensor& mean,
                                       const Tensor& rstd, const Tensor& weight, int64_t batch,
                                       int64_t channels, int64_t area, int64_t groups,
                                       std::array<bool, 3> wanted) {
  const Groups g{input, batch, channels, area, groups};
  if (!g.Fit(weight, {}) || !Alike(grad, input) || !Is(mean, kFloats) || !Alike(mean, rstd) ||
      !mean.sizes().equals({batch, groups}))
    return {};
  const auto vector = [&](bool is_wanted) {
    return is_wanted ? (weight.defined() ? weight : input).new_empty({channels}) : Tensor();
  };
  const Three grads(NewIf(wanted[0], input, input.suggest_memory_format()), vector(wanted[1]),
                    vector(wanted[2]));
  return Made(grads, [&](Call& call) {
    NormaliseBackward(call,
                      {g.OfImage(input), g.OfGroups(mean), g.OfGroups(rstd), g.OfChannels(weight)},
                      g.OfImage(grad),
                      {g.OfImage(std::get<0>(grads)), g.OfChannels(std::get<1>(grads)),
                       g.OfChannels(std::get<2>(grads))});
  });
}

// ---- Weight norm

bool IsMagnitude(const Tensor& g, const Tensor& v, int64_t dim) {
  return Is(v, kFloats) && g.dtype() == v.dtype() && v.dim() > 0 && g.dim() == v.dim() &&
         v.numel() > 0 && (dim == 0 || dim == v.dim() - 1) && g.size(dim) == v.size(dim) &&
         g.numel() == v.size(dim);
}

std::optional<Two> WeightNorm(const Tensor& v, const Tensor& g, int64_t dim) {
  if (!IsMagnitude(g, v, dim)) return {};
  const Tensor out = NewIf(true, v), norms = NewStatistics(v, g.sizes());
  return Made(Two(out, norms), [&](Call& call) {
    Reduce(call, Wide(v), DimsOf(v.sizes()), DimsOf(g.sizes()),
           {Reducer::kSum, "v * v", "put(out, 0, sqrt(total));"}, {In("v", v), Ref("out", norms)});
    Compute(call, Wide(v), ViewOf(out), "v * (g / norm)",
            {In("v", v), In("g", g), In("norm", norms)});
  });
}

std::optional<Two> WeightNormBackward(const Tensor& grad, const Tensor& v, const Tensor& g,
                                      const Tensor& norms, int64_t dim) {
  if (!IsMagnitude(g, v, dim) || !Alike(grad, v) || norms.sizes() != g.sizes()) return {};
  const Tensor of_v = NewIf(true, v), of_g = NewIf(true, g);
  return Made(Two(of_v, of_g), [&](Call& call) {
    Operands operands = {In("grad", grad), In("v", v), In("g", g), In("norm", norms),
                         Ref("of_g", of_g)};
    operands.push_back(
        In("along", Reduced(call, Wide(v), DimsOf(v.sizes()), DimsOf(g.sizes()),
                            {Reducer::kSum, "grad * v",
                             "put(out, 0, total / norm); put(of_g, 0, total / norm);"},
                            operands)));
    Compute(call, Wide(v), ViewOf(of_v), "g / norm * (grad - v * (along / norm))", operands);
  });
}

const PortableTable kNorms("Normalisation",
                           {
                               {"native_batch_norm", Typed(BatchNorm)},
                               {"_native_batch_norm_legit", Typed(BatchNorm)},
                               {"_native_batch_norm_legit.no_stats", Typed(BatchNormUntracked)},
                               {"_batch_norm_with_update", Typed(BatchNormWithUpdate)},
                               {"native_batch_norm_backward", Typed(BatchNormBackward)},
                               {"batch_norm_backward", Typed(BatchNormBackwardWithReserve)},
                               {"native_group_norm", Typed(GroupNorm)},
                               {"native_group_norm_backward", Typed(GroupNormBackward)},
                               {"_weight_norm_interface", Typed(WeightNorm)},
                               {"_weight_norm_interface_backward", Typed(WeightNormBackward)},
                           });

}  // namespace
}  // namespace tenon::portable
