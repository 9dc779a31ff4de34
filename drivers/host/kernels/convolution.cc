// Convolution with 3 by 3 taps and stride 1, by Winograd's method. ATen's kernel is oneDNN's direct
// one, which is near the processor's peak, so only fewer products can beat it.
//
// The images are cut into squares. A chunk of squares is transformed into 16 matrices of squares by
// channels, those are multiplied by 16 of transformed weights, and the products are transformed
// back. The transforms work on a band of an image at a time, which is copied to channels-last.
#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "drivers/host/kernels/kernels.h"
#include "drivers/host/kernels/support/convert.h"
#include "drivers/host/kernels/support/instruction_sets.h"
#include "drivers/host/kernels/support/packed_gemm.h"
#include "drivers/host/kernels/support/packing.h"
#include "drivers/host/kernels/support/vector_math.h"
#include "drivers/host/kernels/support/winograd.h"
#include "drivers/host/kernels/support/winograd_inputs.h"
#include "drivers/host/kernels/support/workers.h"
#include "drivers/host/runtime/context.h"
#include "drivers/host/runtime/stream.h"
#include "oneapi/dnnl/dnnl.h"

namespace tenon::host {
namespace {

constexpr int kPoints = Winograd::kPoints;
// With fewer, the transforms cost about what they save.
constexpr int64_t kFewestChannels = 32, kFewestSquares = 32;
// A band should stay in the second-level cache, and a chunk in the third.
constexpr int64_t kBandFloats = 1 << 15, kChunkFloats = 1 << 20;
// Enough to share the cost of fetching the weights.
constexpr int64_t kFewestSquaresInChunk = 256;

using Places = std::array<float*, kPoints>;

// Some rows of one image of an [N,C,H,W] tensor, as pixels by channels.
Matrices Pixels(const Tensor& t, int64_t image, int64_t row, int64_t rows) {
  const int64_t first = image * t.strides[0] + row * t.strides[2];
  return {t.data + first * drivers::ElementSize(t.dtype),
          t.dtype,
          1,
          rows * t.shape[3],
          t.shape[1],
          0,
          t.strides[3],
          t.strides[1]};
}

// One row of each of the 16 matrices.
Places PointsOf(const Matrices& transformed, int64_t row) {
  Places places;
  for (int i = 0; i < kPoints; ++i)
    places[i] = Row(transformed, row) + i * transformed.batch_stride;
  return places;
}

// How the results are cut into squares, and the images into bands of whole rows of squares.
struct Grid {
  Grid(const Tensor& out, int64_t channels)
      : down(CeilingOf(out.shape[2], 2)),
        across(CeilingOf(out.shape[3], 2)),
        bands_per_image(CeilingOf(down, CeilingOf(kBandFloats, 4 * across * channels))),
        band_rows(CeilingOf(down, bands_per_image)),
        bands(out.shape[0] * bands_per_image) {}

  int64_t Image(int64_t band) const { return band / bands_per_image; }
  int64_t FirstRow(int64_t band) const { return band % bands_per_image * band_rows; }
  int64_t Rows(int64_t band) const { return std::min(band_rows, down - FirstRow(band)); }
  int64_t FirstSquare(int64_t band) const { return (Image(band) * down + FirstRow(band)) * across; }

  int64_t down, across, bands_per_image, band_rows, bands;
};

// One tensor's side of a chunk.
struct Transforming {
  const TenonCore* core;
  const Grid& grid;
  int64_t first_band;
  const Tensor& images;
  // Each square takes `side` by `side` pixels, and the first starts that far outside the image.
  int64_t side, top, left;
  Winograd::Transform transform;
  Matrices transformed;
  // If set, the transform goes from the matrices to the images.
  bool writes = false;
  const float* bias = nullptr;
};

class BandWorker {
 public:
  BandWorker(Workspace& space, const Transforming& problem)
      : p_(problem),
        height_(p_.images.shape[2]),
        width_(p_.images.shape[3]),
        channels_(p_.images.shape[1]),
        pixels_(space.Take((2 * p_.grid.band_rows + 2) * width_, channels_)),
        outside_(space.Take(1, channels_)) {}

  void Run(int64_t task) const {
    const Grid& grid = p_.grid;
    const int64_t band = p_.first_band + task, rows = grid.Rows(band);
    const int64_t top = 2 * grid.FirstRow(band) - p_.top;
    const int64_t first = std::clamp<int64_t>(top, 0, height_);
    const int64_t end = std::clamp<int64_t>(top + 2 * (rows - 1) + p_.side, first, height_);
    const Matrices given = Pixels(p_.images, grid.Image(band), first, end - first);
    const Matrices copy = pixels_.Block(0, 0, given.rows, channels_);
    std::fill_n(Row(outside_), outside_.row_stride, 0.0F);
    if (!p_.writes) CopyBlock(p_.core, copy, given);
    int64_t square = grid.FirstSquare(band) - grid.FirstSquare(p_.first_band);
    for (int64_t y = top; y < top + 2 * rows; y += 2) {
      for (int64_t x = -p_.left; x < 2 * grid.across - p_.left; x += 2) {
        Places pixels;
        for (int64_t i = 0, place = 0; i < p_.side; ++i) {
          for (int64_t j = 0; j < p_.side; ++j) {
            const bool inside = first <= y + i && y + i < end && 0 <= x + j && x + j < width_;
            pixels[place++] = inside ? Row(copy, (y + i - first) * width_ + x + j) : Row(outside_);
          }
        }
        Transform(pixels, PointsOf(p_.transformed, square++));
      }
    }
    if (p_.writes) CopyBlock(p_.core, given, copy);
  }

 private:
  void Transform(const Places& pixels, const Places& points) const {
    if (!p_.writes) return p_.transform(points.data(), pixels.data(), channels_);
    if (p_.bias != nullptr) Simd().add(points[Winograd::kCommonPoint], p_.bias, channels_);
    p_.transform(pixels.data(), points.data(), channels_);
  }

  const Transforming& p_;
  int64_t height_, width_, channels_;
  Matrices pixels_, outside_;
};

enum class Taps { kRead, kReadFlipped, kWrite };

struct TransformingWeights {
  const TenonCore* core;
  const Tensor& weight;
  Taps taps;
  Matrices transformed;  // Outputs by inputs.
};

// A task is a run of output channels.
class WeightWorker {
 public:
  static constexpr int64_t kRun = 16;

  WeightWorker(Workspace& space, const TransformingWeights& problem)
      : p_(problem), copy_(space.Take(9, p_.weight.shape[1])) {}

  void Run(int64_t task) const {
    Places taps;
    for (int i = 0; i < 9; ++i) taps[i] = Row(copy_, p_.taps == Taps::kReadFlipped ? 8 - i : i);
    const int64_t end = std::min((task + 1) * kRun, p_.weight.shape[0]);
    for (int64_t output = task * kRun; output < end; ++output) {
      const Matrices given = Pixels(p_.weight, output, 0, 3);
      const Places points = PointsOf(p_.transformed, output);
      if (p_.taps == Taps::kWrite) {
        WinogradTransforms().grad_weight(taps.data(), points.data(), given.columns);
        CopyBlock(p_.core, given, copy_);
      } else {
        CopyBlock(p_.core, copy_, given);
        WinogradTransforms().weight(points.data(), taps.data(), given.columns);
      }
    }
  }

 private:
  const TransformingWeights& p_;
  Matrices copy_;
};

class Convolver {
 public:
  Convolver(const TenonCore* core, const TenonLaunch* launch)
      : core_(core),
        workers_(core, launch),
        weights_(core, launch),
        inputs_(core, launch),
        results_(core, launch) {}

  // With flipped taps, inputs and outputs change places too, which gives the input's gradient.
  void Convolve(const Tensor& out, const Tensor& in, const Tensor& weight, Taps taps,
                const float* bias, int64_t top, int64_t left) {
    const Matrices weights = Room(weights_, weight.shape[0], weight.shape[1]);
    TransformWeights({core_, weight, taps, weights});
    ForEachChunk(out, in, top, left, [&](Transforming results, const Matrices& inputs, int64_t n) {
      Multiply({results.transformed, inputs, taps == Taps::kRead ? weights.Transposed() : weights,
                1, 0});
      results.transform = WinogradTransforms().result;
      results.writes = true;
      results.bias = bias;
      RunWorkers<BandWorker>(core_, workers_, n, results);
    });
  }

  // Adds the bias's gradient to `grad_bias`, unless that is empty.
  void Differentiate(const Tensor& grad_weight, std::vector<double>& grad_bias, const Tensor& grad,
                     const Tensor& in, int64_t top, int64_t left) {
    const Matrices sums = Room(weights_, grad_weight.shape[0], grad_weight.shape[1]);
    ForEachChunk(grad, in, top, left, [&](Transforming grads, const Matrices& inputs, int64_t n) {
      grads.transform = WinogradTransforms().grad_result;
      RunWorkers<BandWorker>(core_, workers_, n, grads);
      Multiply({sums, grads.transformed.Transposed(), inputs, 1, grads.first_band == 0 ? 0.0F : 1});
      const Matrices totals = grads.transformed.One(Winograd::kCommonPoint);
      for (int64_t square = 0; square < totals.rows; ++square) {
        for (size_t i = 0; i < grad_bias.size(); ++i) grad_bias[i] += Row(totals, square)[i];
      }
    });
    TransformWeights({core_, grad_weight, Taps::kWrite, sums});
  }

 private:
  // The 16 matrices start in different sets of the cache, since a transform visits them together.
  static Matrices Room(Scratch& scratch, int64_t rows, int64_t columns) {
    const int64_t pitch = PaddedPitch(CeilingOf(columns, 16) * 16);
    const int64_t stride = CeilingOf(rows * pitch, 1024) * 1024 + 64;
    return {scratch.Take(kPoints * stride * sizeof(float)),
            TENON_FLOAT32,
            kPoints,
            rows,
            columns,
            stride,
            pitch,
            1};
  }

  // Calls visit(the result's side, the transformed inputs, the number of bands).
  template <typename Visit>
  void ForEachChunk(const Tensor& out, const Tensor& in, int64_t top, int64_t left, Visit visit) {
    const int64_t channels = std::max(in.shape[1], out.shape[1]), threads = core_->thread_count();
    const Grid grid(out, channels);
    const int64_t band_squares = grid.band_rows * grid.across;
    const int64_t wanted = std::max(kChunkFloats / (2 * kPoints * channels), kFewestSquaresInChunk);
    const int64_t chunks = CeilingOf(grid.bands, CeilingOf(wanted, band_squares) * threads);
    const int64_t bands = CeilingOf(grid.bands, chunks);
    Matrices inputs = Room(inputs_, bands * band_squares, in.shape[1]);
    Matrices results = Room(results_, bands * band_squares, out.shape[1]);
    for (int64_t first = 0; first < grid.bands; first += bands) {
      const int64_t n = std::min(bands, grid.bands - first);
      inputs.rows = results.rows = grid.FirstSquare(first + n) - grid.FirstSquare(first);
      RunWorkers<BandWorker>(
          core_, workers_, n,
          Transforming{core_, grid, first, in, 4, top, left, WinogradTransforms().input, inputs});
      visit(Transforming{core_, grid, first, out, 2, 0, 0, nullptr, results}, inputs, n);
    }
  }

  void TransformWeights(const TransformingWeights& problem) {
    const int64_t tasks = CeilingOf(problem.weight.shape[0], WeightWorker::kRun);
    RunWorkers<WeightWorker>(core_, workers_, tasks, problem);
  }

  void Multiply(const Gemm& gemm) {
    PackedGemm(core_, workers_, *NativeTiles(), gemm,
               gemm.beta != 0 ? std::optional(gemm.out) : std::nullopt);
  }

  const TenonCore* core_;
  Scratch workers_, weights_, inputs_, results_;
};

bool Suits(const TenonConvolution& call) {
  if (NativeTiles() == nullptr || call.in->rank != 4 || call.groups != 1) return false;
  // 16-bit instructions save more than the method does.
  const TenonDtype dtype = call.in->dtype;
  if (drivers::IsHalf(dtype) && MultipliesIn16Bits(dnnl_get_effective_cpu_isa(), dtype)) {
    return false;
  }
  const int64_t *taps = call.weight->shape, *out = call.out->shape;
  for (int dim = 0; dim < 2; ++dim) {
    if (taps[2 + dim] != 3 || call.stride[dim] != 1 || call.dilation[dim] != 1 ||
        call.padding[dim] > 2) {
      return false;
    }
  }
  const auto has_pixel_runs = [](const TenonTensor* t) {
    return t == nullptr || (IsAbsentOrFloat(t) && t->shape[2] > 2 && t->shape[3] > 2 &&
                            t->strides[2] == t->shape[3] * t->strides[3]);
  };
  return std::min(taps[0], taps[1]) >= kFewestChannels &&
         out[0] * out[2] * out[3] >= 4 * kFewestSquares && IsAbsentOrFloat(call.bias) &&
         IsAbsentOrFloat(call.grad_bias) &&
         std::ranges::all_of(
             std::array{call.in, call.out, call.weight, call.grad_in, call.grad_weight},
             has_pixel_runs);
}

bool TapsSuit(const TenonCore* core, const Tensor& weight) {
  const Values values = Survey(core, weight);
  return values.moderate && !values.has_many_zeros;
}

Matrices AsRow(std::vector<float>& values) {
  return {reinterpret_cast<char*>(values.data()), TENON_FLOAT32, 1, 1, std::ssize(values), 0, 0, 1};
}

}  // namespace

TenonStatus Convolution(TenonContext* context, const TenonLaunch* launch,
                        const TenonConvolution* call) {
  const TenonCore* core = context->core;
  if (!context->winograd || !Suits(*call)) return TENON_DECLINED;
  launch->stream->Drain(core);
  if (!Survey(core, call->in).moderate || !TapsSuit(core, call->weight)) return TENON_DECLINED;
  std::vector<float> bias(call->out->shape[1]);
  if (call->bias != nullptr) CopyMatrices(core, AsRow(bias), Matrices::Of(call->bias));
  Convolver(core, launch)
      .Convolve(call->out, call->in, call->weight, Taps::kRead,
                call->bias != nullptr ? bias.data() : nullptr, call->padding[0], call->padding[1]);
  return TENON_OK;
}

TenonStatus ConvolutionBackward(TenonContext* context, const TenonLaunch* launch,
                                const TenonConvolution* call) {
  const TenonCore* core = context->core;
  if (!context->winograd || !Suits(*call) ||
      (call->grad_bias != nullptr && call->grad_weight == nullptr)) {
    return TENON_DECLINED;
  }
  launch->stream->Drain(core);
  const auto suits = [&](const Tensor& images) {
    const Values values = Survey(core, images);
    return values.moderate && !(call->grad_weight != nullptr && values.has_outlier);
  };
  if (!suits(call->out) || (call->grad_in != nullptr && !TapsSuit(core, call->weight)) ||
      (call->grad_weight != nullptr && !suits(call->in))) {
    return TENON_DECLINED;
  }
  Convolver convolver(core, launch);
  const int64_t top = call->padding[0], left = call->padding[1];
  if (call->grad_in != nullptr) {
    convolver.Convolve(call->grad_in, call->out, call->weight, Taps::kReadFlipped, nullptr, 2 - top,
                       2 - left);
  }
  if (call->grad_weight == nullptr) return TENON_OK;
  std::vector<double> sums(call->grad_bias != nullptr ? call->out->shape[1] : 0);
  convolver.Differentiate(call->grad_weight, sums, call->out, call->in, top, left);
  std::vector<float> grad_bias(sums.begin(), sums.end());
  if (!sums.empty()) CopyMatrices(core, Matrices::Of(call->grad_bias), AsRow(grad_bias));
  return TENON_OK;
}

}  // namespace tenon::host
