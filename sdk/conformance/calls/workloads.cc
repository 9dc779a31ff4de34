// The workloads. The step is that of a transformer with 16 layers, whose feed-forward part is four
// times as wide as the rest, and whose vocabulary is 16 times as wide.
#include <array>
#include <cmath>

#include "sdk/conformance/calls/workload.h"
#include "sdk/conformance/numbers.h"

namespace tenon::conformance {
namespace {

constexpr int kLayers = 16;
// The weights, counted in matrices of the feed-forward part's size.
constexpr int kMatrices = 3 * kLayers + 4;

using K = TenonKernels;

// Whichever factors are `transposed` lie so in memory, as in a linear layer's three products.
void Matmul(Call& c, int64_t m, int64_t n, int64_t k, bool a_transposed, bool b_transposed) {
  c.flops = 2.0 * m * n * k;
  c.Launch(&K::matmul, {.out = c.Out({1, m, n}),
                        .a = a_transposed ? c.Transposed(c.In({1, k, m})) : c.In({1, m, k}),
                        .b = b_transposed ? c.Transposed(c.In({1, n, k})) : c.In({1, k, n}),
                        .alpha = 1.0 + c.variant});
}

void ScaledMatmul(Call& c) {
  const int64_t m = c.sizes.tokens, k = c.sizes.width, n = 4 * k;
  const auto scales = [&](int64_t rows, int64_t columns) {
    return c.Lend(
        TenonScales{sizeof(TenonScales), c.In({1, 1}, 1, 2, TENON_FLOAT32), rows, columns});
  };
  c.flops = 2.0 * m * n * k;
  c.Launch(&K::scaled_matmul,
           {.out = c.Out({m, n}),
            .a = c.In({m, k}, -1, 1, TENON_FLOAT8_E4M3),
            .b = c.Transposed(c.In({n, k}, -1, 1, TENON_FLOAT8_E4M3)),
            .a_scales = scales(m, k),
            .b_scales = scales(k, n)},
           /*minor=*/1);
}

template <bool backward>
void Attention(Call& c) {
  const auto [tokens, width, vocabulary, length, head] = c.sizes;
  const Call::Extents shape = {tokens / length, width / head, length, head};
  const Call::Extents rows = {tokens / length, width / head, length};
  c.flops = (backward ? 5.0 : 2.0) * tokens * length * width;  // Half of the scores are masked.
  TenonAttention call = {.out = backward ? c.In(shape) : c.Out(shape),
                         .query = c.In(shape),
                         .key = c.In(shape),
                         .value = c.In(shape),
                         .logsumexp = c.In(rows, 2, 3, TENON_FLOAT32),
                         .scale = (1 + c.variant) / std::sqrt(head),
                         .causal = 1};
  if (backward) {
    call.grad_out = c.In(shape);
    for (auto* grad : {&call.grad_query, &call.grad_key, &call.grad_value}) *grad = c.Out(shape);
  }
  if (c.older_core) {
    call.size = offsetof(TenonAttention, lower_right);
    call.window = c.Lend(TenonWindow{sizeof(TenonWindow), 0, 0});
  }
  c.Launch(backward ? &K::attention_backward : &K::attention, call);
}

// A layer of an image model.
template <bool backward>
void Convolution(Call& c) {
  const int64_t batch = 4 * c.sizes.tokens / c.sizes.sequence,
                channels = std::max<int64_t>(c.sizes.width / 16, 8);
  const auto side = static_cast<int64_t>(std::sqrt(c.sizes.sequence));
  const Call::Extents image = {batch, channels, side, side}, filter = {channels, channels, 3, 3};
  const int64_t* ones = c.Lend(std::array<int64_t, 2>{1, 1})->data();
  c.flops = (backward ? 36.0 : 18.0) * batch * channels * channels * side * side;
  c.Launch(backward ? &K::convolution_backward : &K::convolution,
           {.out = backward ? c.In(image) : c.Out(image),
            .in = c.In(image),
            .weight = c.In(filter),
            .stride = ones,
            .padding = ones,
            .dilation = ones,
            .groups = 1,
            .grad_in = backward ? c.Out(image) : nullptr,
            .grad_weight = backward ? c.Out(filter) : nullptr});
}

template <bool backward>
void Norm(Call& c) {
  const int64_t rows = c.sizes.tokens, width = c.sizes.width;
  c.Launch(backward ? &K::norm_backward : &K::norm,
           {.out = backward ? nullptr : c.Out({rows, width}),
            .in = c.In({rows, width}),
            .weight = c.In({width}),
            .bias = backward ? nullptr : c.In({width}),
            .mean = c.In({rows}, -0.1, 0.1, TENON_FLOAT32),
            .rstd = c.In({rows}, 1, 2, TENON_FLOAT32),
            .epsilon = 1e-5 + c.variant,
            .grad_out = backward ? c.In({rows, width}) : nullptr,
            .grad_in = backward ? c.Out({rows, width}) : nullptr,
            .grad_weight = backward ? c.Out({width}) : nullptr,
            .grad_bias = backward ? c.Out({width}) : nullptr});
}

void Elementwise(Call& c, int32_t op, int operands, int64_t widths) {
  const Call::Extents shape = {c.sizes.tokens * c.sizes.width * widths};
  c.Launch(&K::elementwise, {.op = op,
                             .compute = TENON_FLOAT32,
                             .out = c.Out(shape),
                             .x = c.Operand(c.In(shape)),
                             .y = operands > 1 ? c.Operand(c.In(shape)) : nullptr,
                             .alpha = op == TENON_ADD && c.variant != 0 ? c.Scalar(3) : nullptr});
}

template <bool backward>
void Softmax(Call& c) {
  const Call::Extents shape = {c.sizes.tokens, c.sizes.vocabulary};
  c.Launch(backward ? &K::softmax_backward : &K::softmax,
           {.dim = 1,
            .logarithm = 1,
            .out = backward ? c.In(shape, -9, -3) : c.Out(shape),
            .in = backward ? nullptr : c.In(shape),
            .grad_out = backward ? c.In(shape) : nullptr,
            .grad_in = backward ? c.Out(shape) : nullptr});
}

template <bool backward>
void Loss(Call& c) {
  const int64_t rows = c.sizes.tokens, classes = c.sizes.vocabulary;
  c.Launch(backward ? &K::loss_backward : &K::loss,
           {.out = backward ? nullptr : c.Out({rows}),
            .row_weight = backward ? nullptr : c.Out({rows}),
            .in = backward ? nullptr : c.In({rows, classes}),
            .target = c.Indices({rows}, classes),
            .ignore_index = -100,
            .grad_out = backward ? c.In({rows}) : nullptr,
            .grad_in = backward ? c.Out({rows, classes}) : nullptr});
  if (!backward) c.traffic = rows * (8.0 + 3 * SizeOf(c.dtype));
}

// An embedding, or its gradient.
template <bool scatters>
void Index(Call& c) {
  const int64_t tokens = c.sizes.tokens, width = c.sizes.width, words = c.sizes.vocabulary;
  c.Launch(scatters ? &K::scatter : &K::gather,
           {.table = c.In({words, width}),
            .index = c.Expanded(c.Indices({tokens, 1}, words), 1, width),
            .values = scatters ? c.In({tokens, width}) : c.Out({tokens, width}),
            .accumulate = scatters});
  c.traffic = (scatters ? 3.0 : 2.0) * tokens * width * SizeOf(c.dtype);
}

int64_t MatrixElements(const Call& c) { return 4 * c.sizes.width * c.sizes.width; }

const TenonTensor* const* List(Call& c, const TenonTensor* only) { return c.Lend(only); }

void Adam(Call& c) {
  const Call::Extents shape = {MatrixElements(c)};
  c.Launch(&K::optimizer_step, {.algorithm = TENON_ADAMW,
                                .count = 1,
                                .params = List(c, c.In(shape)),
                                .grads = List(c, c.In(shape)),
                                .first = List(c, c.In(shape)),
                                .second = List(c, c.In(shape, 0.1, 1)),
                                .steps = List(c, c.In({}, 9, 9, TENON_FLOAT32)),
                                .learning_rate = c.Lend(TenonOperand{sizeof(TenonOperand), nullptr,
                                                                     c.Scalar(0.5 + c.variant)}),
                                .beta1 = 0.9,
                                .beta2 = 0.95,
                                .epsilon = 1e-8,
                                .weight_decay = 0.1});
  c.traffic = 7.0 * MatrixElements(c) * SizeOf(c.dtype);
}

// Its factor is -1, so that repeated calls do not lead to denormal numbers.
void Unscale(Call& c) {
  c.Launch(&K::unscale, {0, 1, List(c, c.In({MatrixElements(c)})), c.In({1}, -1, -1, TENON_FLOAT32),
                         c.In({1}, 0, 0, TENON_FLOAT32)});
  c.traffic = 2.0 * MatrixElements(c) * SizeOf(c.dtype);
}

int64_t T(const Call& c) { return c.sizes.tokens; }
int64_t W(const Call& c) { return c.sizes.width; }

constexpr Workload kWorkloads[] = {
    {"copy", 0, [](Call& c) { c.LaunchCopy(c.Out({T(c) * W(c)}), c.In({T(c) * W(c)})); }},
    {"matmul.forward", kMatrices, [](Call& c) { Matmul(c, T(c), 4 * W(c), W(c), false, true); }},
    {"matmul.grad_input", kMatrices,
     [](Call& c) { Matmul(c, T(c), W(c), 4 * W(c), false, false); }},
    {"matmul.grad_weight", kMatrices,
     [](Call& c) { Matmul(c, 4 * W(c), W(c), T(c), true, false); }},
    {"attention", kLayers, Attention<false>},
    {"attention_backward", kLayers, Attention<true>},
    {"norm", 2 * kLayers + 1, Norm<false>},
    {"norm_backward", 2 * kLayers + 1, Norm<true>},
    {"elementwise.add", 4 * kLayers, [](Call& c) { Elementwise(c, TENON_ADD, 2, 1); }},
    {"elementwise.gelu", kLayers, [](Call& c) { Elementwise(c, TENON_GELU, 1, 4); }},
    {"elementwise.gelu_backward", kLayers,
     [](Call& c) { Elementwise(c, TENON_GELU_BACKWARD, 2, 4); }},
    {"reduce.columns", 2 * kLayers,
     [](Call& c) {
       c.Launch(&K::reduce, {0, TENON_REDUCE_SUM, c.Out({1, 4 * W(c)}), c.In({T(c), 4 * W(c)})});
     }},
    {"reduce.norm", kMatrices,
     [](Call& c) {
       c.Launch(&K::reduce, {0, TENON_REDUCE_NORM, c.Out({1}), c.In({MatrixElements(c)}), 2});
     }},
    {"cast.from_float32", kMatrices,
     [](Call& c) {
       c.Launch(&K::cast,
                {0, c.Out({MatrixElements(c)}), c.In({MatrixElements(c)}, -1, 1, TENON_FLOAT32)});
     }},
    {"cast.transposed", 4 * kLayers,
     [](Call& c) {
       c.Launch(&K::cast, {0, c.Out({T(c), W(c)}), c.Transposed(c.In({W(c), T(c)}))});
     }},
    {"fill", 4,
     [](Call& c) { c.Launch(&K::fill, {0, c.Out({MatrixElements(c)}), c.Scalar(c.variant)}); }},
    {"random.dropout", 2 * kLayers,
     [](Call& c) {
       c.Launch(&K::random, {0, TENON_BERNOULLI, c.Out({T(c) * W(c)}), 0.9, 0, 7ULL + c.variant});
     }},
    {"softmax", 1, Softmax<false>},
    {"softmax_backward", 1, Softmax<true>},
    {"gather", 1, Index<false>},
    {"scatter", 1, Index<true>},
    {"loss", 1, Loss<false>},
    {"loss_backward", 1, Loss<true>},
    {"optimizer_step.adamw", kMatrices + 4, Adam},
    {"unscale", 0, Unscale},
    {"scan", 0,
     [](Call& c) { c.Launch(&K::scan, {0, c.Out({T(c), W(c)}), c.In({T(c), W(c)}), 1}); }},
    {"scaled_matmul", 0, ScaledMatmul},
    {"convolution", 0, Convolution<false>},
    {"convolution_backward", 0, Convolution<true>},
};

}  // namespace

std::span<const Workload> Workloads() { return kWorkloads; }

}  // namespace tenon::conformance
