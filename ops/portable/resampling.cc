// Padding by reflection or replication, interpolation, and sampling at a grid's points.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

using Arguments = std::span<const c10::IValue>;

// As resample.cl numbers them.
enum Method {
  kReflect,
  kReplicate,
  kNearest,
  kNearestExact,
  kLinear,
  kCubic,
  kSmoothLinear,
  kSmoothCubic
};

// What happens along one dimension.
struct Pass {
  int64_t dim, inputs, outputs;
  int64_t left = 0;
  double scale = 1;
};

// One dimension at a time, with full precision between the passes. Backward, `in` is a gradient.
Maybe Resample(Method method, bool backward, const Tensor& in, std::vector<Pass> passes,
               bool corners, at::MemoryFormat format) {
  Integers shape = in.sizes().vec();
  for (const Pass& pass : passes) shape[pass.dim] = backward ? pass.inputs : pass.outputs;
  // As in ATen, a scale that leaves the size alone has no effect on these.
  std::erase_if(passes, [&](const Pass& pass) {
    return method <= kLinear && pass.inputs == pass.outputs && pass.left == 0;
  });
  const Tensor out = NewTensor(in, shape, format);
  return Made(out, [&](Call& call) {
    const bool moves = method < kLinear && !backward;
    View from = moves ? Bits(ViewOf(in)) : ViewOf(in);
    const View last = moves ? Bits(ViewOf(out)) : ViewOf(out);
    if (passes.empty()) Copy(call, last, from);
    for (const Pass& pass : passes) {
      const TenonDtype compute = Wide(from.dtype);
      const View to = &pass == &passes.back()
                          ? last
                          : call.Scratch(With(from.shape, pass.dim, last.shape[pass.dim]),
                                         moves ? from.dtype : compute);
      const Operands operands = {Ref("out", to),
                                 Ref("in", Starts(from, pass.dim)),
                                 Coordinate("i", to.shape, pass.dim),
                                 Long("stride", from.strides[pass.dim]),
                                 Long("inputs", pass.inputs),
                                 Long("outputs", pass.outputs),
                                 Long("left", pass.left),
                                 Long("corners", corners),
                                 Long("scale_bits", std::bit_cast<uint32_t>(float(pass.scale))),
                                 Number("scale", pass.scale),
                                 Define("METHOD", method)};
      Map(call, compute, to.shape, Body("resample.cl", backward ? "BACKWARD" : "FORWARD"), operands,
          backward ? 16 : 2);
      from = to;
    }
  });
}

// The arguments are ([grad,] self, padding).
template <Method method, int dims, bool backward>
bool Pad(Arguments arguments, std::vector<c10::IValue>& results) {
  const Tensor &in = arguments[0].toTensor(), &self = arguments[backward].toTensor();
  const Integers padding = arguments.back().toIntVector();
  if (!Is(self, backward ? kFloats : kNumbers) || padding.size() != 2 * dims ||
      self.dim() < dims + 1 || self.dim() > dims + 2 ||
      std::ranges::count(self.sizes().slice(self.dim() - dims - 1), 0) != 0) {
    return false;
  }
  std::vector<Pass> passes;
  Integers padded = self.sizes().vec();
  for (int d = 0; d < dims; ++d) {
    const int64_t dim = self.dim() - 1 - d, size = self.size(dim), left = padding[2 * d],
                  right = padding[2 * d + 1];
    padded[dim] += left + right;
    if (padded[dim] < 1 || std::min(left, right) <= -size ||
        (method == kReflect && std::max(left, right) >= size))
      return false;
    passes.push_back({dim, size, padded[dim], left});
  }
  if (backward && !IsAbsentOr(in, padded, self.scalar_type())) return false;
  const bool batched = dims > 1 && self.dim() == dims + 2;
  const Maybe out = Resample(method, backward, in, passes, false,
                             batched ? self.suggest_memory_format() : at::MemoryFormat::Contiguous);
  if (out) results.emplace_back(*out);
  return out.has_value();
}

// The arguments are (in, output_size, [input_size,] [align_corners,] a scale for each dimension).
template <Method method, int dims, bool backward>
bool Interpolate(Arguments arguments, std::vector<c10::IValue>& results) {
  const Tensor& in = arguments[0].toTensor();
  const Integers outputs = arguments[1].toIntVector(),
                 whole = backward ? arguments[2].toIntVector() : in.sizes().vec();
  const bool corners = method >= kLinear && arguments[2 + backward].toBool();
  const bool takes_dtype =
      Is(in, kFloats) || (method < kLinear && !backward && in.dtype() == at::kByte);
  if (!takes_dtype || outputs.size() != dims || whole.size() != dims + 2 || in.dim() != dims + 2 ||
      whole[0] != in.size(0) || whole[1] != in.size(1) || whole[1] == 0) {
    return false;
  }
  std::vector<Pass> passes;
  for (int d = dims - 1; d >= 0; --d) {
    const int64_t from = whole[2 + d], to = outputs[d];
    if (from < 1 || to < 1 || (backward && in.size(2 + d) != to)) return false;
    const double given = arguments.last(dims)[d].toOptional<double>().value_or(0);
    const double scale = corners     ? (to > 1 ? double(from - 1) / double(to - 1) : 0)
                         : given > 0 ? 1 / given
                                     : double(from) / double(to);
    passes.push_back({2 + d, from, to, 0, scale});
  }
  // ATen's other gradients are contiguous.
  const bool keeps_format = !backward || method == kLinear || (method < kLinear && dims == 2);
  const Maybe out =
      Resample(method, backward, in, passes, corners,
               keeps_format ? in.suggest_memory_format() : at::MemoryFormat::Contiguous);
  if (out) results.emplace_back(*out);
  return out.has_value();
}

// ---- grid_sample

struct Sampling {
  bool IsValid(int64_t dims) const {
    return Is(input, kFloats) && Is(grid, kFloats) && grid.dtype() == input.dtype() &&
           input.dim() == dims + 2 && grid.dim() == dims + 2 && grid.size(0) == input.size(0) &&
           grid.size(-1) == dims && input.numel() > 0 && grid.numel() > 0 && mode >= 0 &&
           mode < (dims == 2 ? 3 : 2) && padding >= 0 && padding < 3;
  }
  Integers ResultShape() const {
    Integers shape = grid.sizes().slice(0, grid.dim() - 1).vec();
    shape.insert(shape.begin() + 1, input.size(1));
    return shape;
  }

  // Makes `places` as [N, 1, points, taps], and `weights` with a last dimension for the slopes.
  void FindTaps(Call& call, const Tensor& points) {
    const int64_t dims = grid.size(-1), side = std::array{2, 1, 4}[mode];
    const Dims shape = {points.size(0), 1, points.size(1),
                        static_cast<int64_t>(std::pow(side, dims))};
    places = call.Scratch(shape, TENON_INT64);
    weights = call.Scratch(Inserted(shape, 4, dims + 1), Wide(input));
    Map(call, Wide(input), shape, Body("grid_sample.cl", "FIND_TAPS"),
        {Ref("places", places), Ref("weights", weights.Selected(4, 0)),
         Ref("grid", Unsqueezed(Starts(ViewOf(points), 2), 1)), Coordinate("tap", shape, 3),
         Long("grid_step", points.stride(2)), Long("corners", corners),
         Longs("sizes", {input.size(-1), input.size(-2), input.size(-3)}), Define("DIMS", dims),
         Define("MODE", mode), Define("PADDING", padding)},
        8);
  }
  Operands TapSizes(const Tensor& image) const {
    return {Long("pitch", weights.shape[4]), Long("taps", places.shape[3]),
            Long("area", image.size(2))};
  }

  Tensor input, grid;
  int64_t mode, padding;
  bool corners;
  View places, weights;
};

template <int dims>
Maybe SampleGrid(const Tensor& input, const Tensor& grid, int64_t mode, int64_t padding,
                 bool corners) {
  Sampling s{input, grid, mode, padding, corners};
  if (!s.IsValid(dims)) return {};
  const Tensor image = input.contiguous().flatten(2), points = grid.flatten(1, -2),
               out = input.new_empty(s.ResultShape());
  return Made(out, [&](Call& call) {
    s.FindTaps(call, points);
    const View to = ViewOf(out.flatten(2));
    Operands operands = s.TapSizes(image);
    operands.insert(operands.end(), {Ref("out", to), Ref("image", Starts(ViewOf(image), 2)),
                                     Ref("places", s.places.Selected(3, 0)),
                                     Ref("weights", s.weights.Selected(4, 0).Selected(3, 0))});
    Map(call, Wide(input), to.shape, Body("grid_sample.cl", "SAMPLE"), operands, s.places.shape[3]);
  });
}

template <int dims>
std::optional<Two> SampleGridBackward(const Tensor& given, const Tensor& input, const Tensor& grid,
                                      int64_t mode, int64_t padding, bool corners,
                                      std::array<bool, 2> wanted) {
  Sampling s{input, grid, mode, padding, corners};
  if (!s.IsValid(dims) || !IsAbsentOr(given, s.ResultShape(), input.scalar_type())) return {};
  const Tensor image = input.contiguous().flatten(2), points = grid.flatten(1, -2),
               grad = given.flatten(2);
  const Tensor of_input = NewIf(wanted[0], input), of_grid = NewIf(true, grid);
  return Made(Two(of_input, of_grid), [&](Call& call) {
    s.FindTaps(call, points);
    const View slopes = ViewOf(of_grid.flatten(1, -2)), grads = ViewOf(grad);
    Operands operands = s.TapSizes(image);
    operands.insert(operands.end(),
                    {Ref("out", slopes), Ref("image", Starts(Starts(ViewOf(image), 1), 2)),
                     Ref("grad", Starts(grads, 1).Transposed(1, 2)),
                     Ref("places", Starts(s.places.Selected(1, 0), 2)),
                     Ref("weights", s.weights.Selected(3, 0).Selected(1, 0).Narrowed(2, 1, dims)),
                     Long("channels", grad.size(1)), Long("grad_step", grad.stride(1))});
    Map(call, Wide(input), slopes.shape, Body("grid_sample.cl", "GRID_GRADIENT"), operands,
        grad.size(1) * s.places.shape[3]);
    if (!wanted[0]) return;
    const View terms = call.Scratch(With(s.places.shape, 1, grad.size(1)), Wide(input));
    Compute(call, Wide(input), terms, "x * y",
            {In("x", Unsqueezed(grads, 3)), In("y", s.weights.Selected(4, 0))});
    const auto flat = [](const View& view) {
      const Dims shape = {view.shape[0], view.shape[1], view.shape[2] * view.shape[3]};
      return view.As(shape, drivers::DenseStrides(shape));
    };
    // With one more place, for the taps that lie outside.
    const View sums = call.Scratch({image.size(0), image.size(1), image.size(2) + 1}, Wide(input));
    Zero(call, sums);
    Scatter(call, {sums, flat(s.places), flat(terms), 2, false, Reducer::kSum});
    Copy(call, ViewOf(of_input.flatten(2)), sums.Narrowed(2, 0, image.size(2)));
  });
}

// The name of a template cannot be put in parentheses.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define TENON_BOTH_WAYS(name, function, method, dims) \
  {name, function<method, dims, false>}, { name "_backward", function<method, dims, true> }
// NOLINTEND(bugprone-macro-parentheses)

const PortableTable kResampling(
    "Padding and resampling",
    {
        TENON_BOTH_WAYS("reflection_pad1d", Pad, kReflect, 1),
        TENON_BOTH_WAYS("reflection_pad2d", Pad, kReflect, 2),
        TENON_BOTH_WAYS("reflection_pad3d", Pad, kReflect, 3),
        TENON_BOTH_WAYS("replication_pad1d", Pad, kReplicate, 1),
        TENON_BOTH_WAYS("replication_pad2d", Pad, kReplicate, 2),
        TENON_BOTH_WAYS("replication_pad3d", Pad, kReplicate, 3),
        TENON_BOTH_WAYS("upsample_nearest1d", Interpolate, kNearest, 1),
        TENON_BOTH_WAYS("upsample_nearest2d", Interpolate, kNearest, 2),
        TENON_BOTH_WAYS("upsample_nearest3d", Interpolate, kNearest, 3),
        TENON_BOTH_WAYS("_upsample_nearest_exact1d", Interpolate, kNearestExact, 1),
        TENON_BOTH_WAYS("_upsample_nearest_exact2d", Interpolate, kNearestExact, 2),
        TENON_BOTH_WAYS("_upsample_nearest_exact3d", Interpolate, kNearestExact, 3),
        TENON_BOTH_WAYS("upsample_linear1d", Interpolate, kLinear, 1),
        TENON_BOTH_WAYS("upsample_bilinear2d", Interpolate, kLinear, 2),
        TENON_BOTH_WAYS("upsample_trilinear3d", Interpolate, kLinear, 3),
        TENON_BOTH_WAYS("upsample_bicubic2d", Interpolate, kCubic, 2),
        TENON_BOTH_WAYS("_upsample_bilinear2d_aa", Interpolate, kSmoothLinear, 2),
        TENON_BOTH_WAYS("_upsample_bicubic2d_aa", Interpolate, kSmoothCubic, 2),
        {"grid_sampler_2d", Typed(SampleGrid<2>)},
        {"grid_sampler_3d", Typed(SampleGrid<3>)},
        {"grid_sampler_2d_backward", Typed(SampleGridBackward<2>)},
        {"grid_sampler_3d_backward", Typed(SampleGridBackward<3>)},
    });

}  // namespace
}  // namespace tenon::portable
