// Convolution on cuDNN, and a naive kernel for the calls that it does not take.
#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/cudnn.h"
#include "drivers/cuda/kernels/support/layout.cuh"
#include "drivers/cuda/kernels/support/team.cuh"

namespace tenon::cuda {
namespace {

// A tensor of five dimensions: [N,C,D,H,W], or [O,C/groups,D,H,W] for the weight.
struct Volume {
  static Volume Of(const Tensor& tensor) {
    Volume volume{StridedSpan::Of(tensor), {1, 1, 1, 1, 1}, {}};
    std::copy(tensor.shape.begin(), tensor.shape.end(), volume.shape);
    std::copy(tensor.strides.begin(), tensor.strides.end(), volume.strides);
    return volume;
  }

  struct Place {
    int64_t at[5];
  };
  // In row-major order, with `second` for the size of dimension 1.
  TENON_INLINE Place PlaceOf(int64_t number, int64_t second) const {
    Place place;
    TENON_UNROLL for (int dim = 4; dim > 0; --dim) {
      const int64_t size = dim == 1 ? second : shape[dim];
      place.at[dim] = number % size;
      number /= size;
    }
    place.at[0] = number;
    return place;
  }
  TENON_INLINE int64_t OffsetOf(const Place& place) const {
    int64_t offset = 0;
    TENON_UNROLL for (int dim = 0; dim < 5; ++dim) offset += place.at[dim] * strides[dim];
    return offset;
  }
  TENON_INLINE int64_t area() const { return shape[2] * shape[3] * shape[4]; }

  StridedSpan span;
  int64_t shape[5], strides[5];
};

// Each pass sums over the same triples of places in x, w and y. A team takes one element of the
// result, and goes through the places in another tensor that it meets.
template <typename T>
struct Correlate {
  using Place = Volume::Place;

  TENON_INLINE int64_t Terms() const {
    if (result == ConvolutionPass::kW) return y.shape[0] * y.area();
    return (result == ConvolutionPass::kY ? w.shape[1] : filters) * w.area();
  }

  TENON_INLINE T Term(const Place& own, int64_t term) const {
    Place in_x = own, in_w = own, in_y = own;
    if (result == ConvolutionPass::kX) {
      in_w = w.PlaceOf(term, 1);
      in_y.at[1] = in_w.at[0] += own.at[1] / w.shape[1] * filters;
      in_w.at[1] = own.at[1] % w.shape[1];
      TENON_UNROLL for (int d = 0; d < 3; ++d) {
        const int64_t start = own.at[d + 2] + padding[d] - in_w.at[d + 2] * dilation[d];
        in_y.at[d + 2] = start / stride[d];
        if (start < 0 || start % stride[d] != 0 || in_y.at[d + 2] >= y.shape[d + 2]) return 0;
      }
      return y.span.Get<T>(y.OffsetOf(in_y)) * w.span.Get<T>(w.OffsetOf(in_w));
    }
    if (result == ConvolutionPass::kY) {
      in_w = w.PlaceOf(term, w.shape[1]);
      in_w.at[0] = own.at[1];
    } else {
      in_y = y.PlaceOf(term, 1);
      in_y.at[1] = own.at[0];
    }
    in_x.at[0] = in_y.at[0];
    in_x.at[1] = in_w.at[0] / filters * w.shape[1] + in_w.at[1];
    TENON_UNROLL for (int d = 0; d < 3; ++d) {
      in_x.at[d + 2] = in_y.at[d + 2] * stride[d] - padding[d] + in_w.at[d + 2] * dilation[d];
      if (in_x.at[d + 2] < 0 || in_x.at[d + 2] >= x.shape[d + 2]) return 0;
    }
    return x.span.Get<T>(x.OffsetOf(in_x)) * (result == ConvolutionPass::kY
                                                  ? w.span.Get<T>(w.OffsetOf(in_w))
                                                  : y.span.Get<T>(y.OffsetOf(in_y)));
  }

  __device__ void operator()(const Team& team, int64_t number) const {
    const Volume& out = result == ConvolutionPass::kY ? y : result == ConvolutionPass::kX ? x : w;
    const Place own = out.PlaceOf(number, out.shape[1]);
    T sum = 0;
    for (int64_t term = team.rank; term < Terms(); term += team.size) sum += Term(own, term);
    sum = team.Reduce(sum, Adds());
    if (team.rank == 0) out.span.Put(out.OffsetOf(own), bias ? sum + bias.Get<T>(own.at[1]) : sum);
  }

  ConvolutionPass::Result result;
  Volume x, w, y;
  StridedSpan bias;
  int64_t filters;  // In a group.
  int64_t stride[3] = {1, 1, 1}, padding[3] = {}, dilation[3] = {1, 1, 1};
};

template <typename T>
void CorrelateIn(Call& call, const ConvolutionPass& pass, int64_t count, const Tensor& bias) {
  const int64_t groups = pass.x.shape[1] / pass.w.shape[1];
  Correlate<T> body{pass.result,        Volume::Of(pass.x),       Volume::Of(pass.w),
                    Volume::Of(pass.y), StridedSpan::Along(bias), pass.w.shape[0] / groups};
  std::copy(pass.stride.begin(), pass.stride.end(), body.stride);
  std::copy(pass.padding.begin(), pass.padding.end(), body.padding);
  std::copy(pass.dilation.begin(), pass.dilation.end(), body.dilation);
  ForEachInTeams(call, count, count >= kBusyThreads ? 1 : TeamFor(body.Terms()), body);
}

// A vector of one value for each channel, with y's rank and the sizes `shape`.
Tensor ByChannel(const Tensor& vector, const Dims& shape) {
  Dims strides(shape.size());
  strides[1] = vector.strides[0];
  return vector.As(shape, strides);
}

void Convolve(Call& call, const TenonConvolution& args, ConvolutionPass pass,
              const Tensor& bias = {}) {
  const int dims = pass.x.rank() - 2;
  pass.stride.assign(args.stride, args.stride + dims);
  pass.padding.assign(args.padding, args.padding + dims);
  pass.dilation.assign(args.dilation, args.dilation + dims);
  if (dims == 1) {  // cuDNN wants two.
    pass.stride.push_back(1);
    pass.padding.push_back(0);
    pass.dilation.push_back(1);
    for (Tensor* tensor : {&pass.x, &pass.w, &pass.y}) {
      tensor->shape.push_back(1);
      tensor->strides.push_back(1);
    }
  }
  Tensor& out = pass.result == pass.kY ? pass.y : pass.result == pass.kX ? pass.x : pass.w;
  Dims order(out.rank());
  std::iota(order.begin(), order.end(), 0);
  if (!pass.y.HasStrides(DenseStrides(pass.y.shape)) && pass.y.strides[1] == 1) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());  // Channels last.
  }
  // The bias is added afterwards, and the result must be rounded only once.
  pass.widened = bias && IsHalf(out.dtype);
  const TenonDtype dtype = pass.widened ? TENON_FLOAT32 : out.dtype;
  for (Tensor* tensor : {&pass.x, &pass.w, &pass.y}) {
    *tensor = tensor == &out ? call.DenseOutput(*tensor, dtype, order)
                             : call.DenseInput(*tensor, dtype, order);
  }
  if (!ConvolveOnDnn(call, pass)) {
    TENON_IN_FLOATING(out.dtype, CorrelateIn, call, pass, out.count(), bias);
  } else if (bias) {
    AddTo(call, out, ByChannel(bias, out.shape));
  }
}

bool CanConvolve(const TenonConvolution& args) {
  const Tensor in = args.in, weight = args.weight;
  return IsFloating(in.dtype) && weight.dtype == in.dtype && args.out->dtype == in.dtype &&
         in.count() > 0 && weight.count() > 0;
}

}  // namespace

bool Convolution(Call& call, const TenonConvolution& args) {
  if (!CanConvolve(args)) return false;
  Convolve(call, args, {ConvolutionPass::kY, args.in, args.weight, args.out}, args.bias);
  return true;
}

bool ConvolutionBackward(Call& call, const TenonConvolution& args) {
  if (!CanConvolve(args)) return false;
  if (args.grad_in != nullptr) {
    Convolve(call, args, {ConvolutionPass::kX, args.grad_in, args.weight, args.out});
  }
  if (args.grad_weight != nullptr) {
    Convolve(call, args, {ConvolutionPass::kW, args.in, args.grad_weight, args.out});
  }
  if (args.grad_bias != nullptr) {
    Dims shape(args.out->rank, 1);
    shape[1] = args.out->shape[1];
    Sum(call, ByChannel(args.grad_bias, shape), args.out);
  }
  return true;
}

}  // namespace tenon::cuda
