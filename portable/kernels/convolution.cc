// Convolutions as contractions, which gather their patches as they go.
#include <algorithm>
#include <numeric>

#include "portable/general/contract.h"
#include "portable/general/reduce.h"
#include "portable/general/views.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {
namespace {

// Every call as one over three dimensions, with the groups as a dimension of their own.
struct Geometry {
  explicit Geometry(const TenonConvolution& args)
      : groups(args.groups), missing(5 - args.weight->rank) {
    for (int d = missing; d < 3; ++d) {
      stride[d] = args.stride[d - missing];
      padding[d] = args.padding[d - missing];
      dilation[d] = args.dilation[d - missing];
    }
  }

  // An image as [N, groups, channels, D, H, W] from dimension 1, and a weight as
  // [groups, outputs, inputs, D, H, W] from dimension 0.
  View Lifted(View view, int dim) const {
    for (int d = 0; d < missing; ++d) view = Unsqueezed(view, 2);
    return Split(view, dim, groups);
  }

  int64_t groups;
  int missing;
  Triple stride{1, 1, 1}, padding{}, dilation{1, 1, 1};
};

Triple Along(int d, int64_t step) {
  Triple steps{};
  steps[d] = step;
  return steps;
}

// A contraction whose b is `image`, with its window starting at `origin`.
Contraction Over(const View& image, const Triple& origin) {
  Contraction c{.b = image,
                .window = Window{origin, {image.shape[3], image.shape[4], image.shape[5]}}};
  for (int d = 0; d < 3; ++d) c.b = c.b.Narrowed(3 + d, origin[d], 1);
  return c;
}

void AddBias(Contraction& c, const View& bias) {
  if (!bias) return;
  c.bias = bias;
  c.m.bias = bias.strides[0];
  c.batch[0].bias = c.m.size * bias.strides[0];
}

void WeightGradient(Call& call, const TenonConvolution& args) {
  const Geometry g(args);
  const View in = g.Lifted(args.in, 1), grad = g.Lifted(args.out, 1);
  const View weight = g.Lifted(args.grad_weight, 0);
  Contraction c = Over(in, {-g.padding[0], -g.padding[1], -g.padding[2]});
  c.out = weight, c.a = grad;
  c.batch[0] = {g.groups, grad.strides[1], in.strides[1], weight.strides[0]};
  c.m = {weight.shape[1], grad.strides[2], 0, weight.strides[1]};
  c.n[0] = {weight.shape[2], 0, in.strides[2], weight.strides[2]};
  c.k[0] = {in.shape[0], grad.strides[0], in.strides[0]};
  for (int d = 0; d < 3; ++d) {
    c.n[d + 1] = {weight.shape[3 + d],   0, g.dilation[d] * in.strides[3 + d],
                  weight.strides[3 + d], 0, Along(d, g.dilation[d])};
    c.k[d + 1] = {grad.shape[3 + d],    grad.strides[3 + d], g.stride[d] * in.strides[3 + d], 0, 0,
                  Along(d, g.stride[d])};
  }
  Contract(call, c);
}

}  // namespace

void Convolution(Call& call, const TenonConvolution& args) {
  const Geometry g(args);
  const View in = g.Lifted(args.in, 1), out = g.Lifted(args.out, 1);
  const View weight = g.Lifted(args.weight, 0);
  Contraction c = Over(in, {-g.padding[0], -g.padding[1], -g.padding[2]});
  c.out = out, c.a = weight;
  c.batch[0] = {g.groups, weight.strides[0], in.strides[1], out.strides[1]};
  c.m = {weight.shape[1], weight.strides[1], 0, out.strides[2]};
  c.n[0] = {in.shape[0], 0, in.strides[0], out.strides[0]};
  c.k[0] = {weight.shape[2], weight.strides[2], in.strides[2]};
  for (int d = 0; d < 3; ++d) {
    c.n[d + 1] = {out.shape[3 + d],   0, g.stride[d] * in.strides[3 + d],
                  out.strides[3 + d], 0, Along(d, g.stride[d])};
    c.k[d + 1] = {
        weight.shape[3 + d],    weight.strides[3 + d], g.dilation[d] * in.strides[3 + d], 0, 0,
        Along(d, g.dilation[d])};
  }
  AddBias(c, args.bias);
  Contract(call, c);
}

// Positions that leave one remainder by the stride are reached by the same taps of the weight. So
// each such phase is a convolution with stride 1, and no product with an inserted zero is made.
void TransposedConvolution(Call& call, const TenonConvolution& args) {
  const Geometry g(args);
  const View source = g.Lifted(args.out, 1), result = g.Lifted(args.grad_in, 1);
  const View weight = g.Lifted(args.weight, 0);
  Triple phases;
  for (int d = 0; d < 3; ++d) phases[d] = std::min(g.stride[d], result.shape[3 + d]);
  for (int64_t number = 0; number < phases[0] * phases[1] * phases[2]; ++number) {
    const Triple phase = {number / phases[2] / phases[1], number / phases[2] % phases[1],
                          number % phases[2]};
    View taps = weight, out = result;
    Triple origin;
    std::array<Axis, 4> n, k;
    for (int d = 0; d < 3; ++d) {
      const int64_t stride = g.stride[d], size = weight.shape[3 + d], at = phase[d] + g.padding[d];
      const int64_t apart = stride / std::gcd(stride, g.dilation[d]);
      const int64_t back = apart * g.dilation[d] / stride;
      int64_t first = 0;
      while (first < size && (at - first * g.dilation[d]) % stride != 0) ++first;
      origin[d] = (at - first * g.dilation[d]) / stride;
      taps = taps.Narrowed(3 + d, first, 1);
      out = out.Narrowed(3 + d, phase[d], 1);
      n[d + 1] = {CeilDiv(result.shape[3 + d] - phase[d], stride),
                  0,
                  source.strides[3 + d],
                  stride * result.strides[3 + d],
                  0,
                  Along(d, 1)};
      k[d + 1] = {CeilDiv(size - first, apart),
                  apart * weight.strides[3 + d],
                  -back * source.strides[3 + d],
                  0,
                  0,
                  Along(d, -back)};
    }
    Contraction c = Over(source, origin);
    c.out = out, c.a = taps, c.n = n, c.k = k;
    c.batch[0] = {g.groups, weight.strides[0], source.strides[1], result.strides[1]};
    c.m = {weight.shape[2], weight.strides[2], 0, result.strides[2]};
    c.n[0] = {result.shape[0], 0, source.strides[0], result.strides[0]};
    c.k[0] = {weight.shape[1], weight.strides[1], source.strides[2]};
    AddBias(c, args.bias);
    Contract(call, c);
  }
}

void ConvolutionBackward(Call& call, const TenonConvolution& args) {
  if (args.grad_in != nullptr) {
    TenonConvolution unbiased = args;
    unbiased.bias = nullptr;
    TransposedConvolution(call, unbiased);
  }
  if (args.grad_weight != nullptr) WeightGradient(call, args);
  if (args.grad_bias == nullptr) return;
  const View grad = args.out, sums = args.grad_bias;
  const Dims kept = With(Dims(grad.rank(), 1), 1, grad.shape[1]);
  Reduce(call, Wide(grad.dtype), grad.shape, kept, {Reducer::kSum, "x"},
         {In("x", grad), Ref("out", sums.As(kept, Dims(grad.rank(), sums.strides[0])))});
}

}  // namespace tenon::portable
