// Level 2: matmul, convolution and attention.
#include <algorithm>
#include <array>
#include <cmath>

#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

// With small integers every sum is exact in float32, so a result must be the true one rounded once,
// bit for bit. Fractions show a driver that multiplies in less than the dtype's precision.
void Matmul(Trial& trial, std::array<int64_t, 4> sizes, TenonDtype dtype) {
  const int64_t batch = sizes[0], m = sizes[1], n = sizes[2], k = sizes[3];
  const TenonDtype out_dtype = trial.Pick({dtype, dtype, Widened(dtype)});
  const bool fractions = k < 40 && trial.OneIn(4);
  const Values values = fractions ? trial.Uniforms(-1, 1) : trial.Integers(-15, 15);
  const double alpha = trial.Pick({1.0, 1.0, -0.5, 0.0}), beta = trial.Pick({1.0, 0.0, 2.0});
  trial.Note("alpha ", alpha, ", beta ", beta);
  const Tensor* a = trial.In("a", {batch, m, k}, dtype, values);
  const Tensor* b = trial.In("b", {batch, k, n}, dtype, values);
  const bool biased = m * n < 1'000'000 && !trial.OneIn(3), in_place = biased && trial.OneIn(2);
  const Values added = biased && beta != 0 ? values : nullptr;
  const Tensor* out = trial.Out("out", {batch, m, n}, out_dtype, in_place ? added : nullptr);
  const Tensor* bias = in_place ? out
                       : biased ? trial.In("bias", {batch, m, n}, out_dtype, added)
                                : nullptr;
  if (!trial.Run(&TenonKernels::matmul, {0, out, a, b, bias, alpha, beta})) return;
  const auto exact = [&](int64_t i) {
    const int64_t row = i / n * k, column = i / (m * n) * k * n + i % n;
    Real sum = 0;
    for (int64_t j = 0; j < k; ++j) sum += a->real(row + j) * b->real(column + j * n);
    return alpha * sum + (added ? beta * bias->real(i) : 0);
  };
  trial.Expect(out, exact, {Widened(dtype), fractions ? 64.0L : 0});
}

void SmallMatmul(Trial& trial) {
  const auto size = [&] { return trial.Pick({1, 1, 2, 7, 16, 33}); };
  Matmul(trial, {trial.Pick({1, 1, 2, 3}), size(), size(), size()}, trial.AnyFloat());
}

// Integers wrap around, and come with no factors.
void WholeOrComplexMatmul(Trial& trial) {
  const TenonDtype dtype = trial.OneIn(3) ? trial.Between(TENON_COMPLEX64, TENON_COMPLEX128)
                                          : trial.Between(TENON_UINT8, TENON_INT64);
  const int64_t m = trial.Between(1, 9), n = trial.Between(1, 9), k = trial.Between(1, 9);
  const Values values = [&, part = trial.Integers(-15, 15)](int64_t i) {
    return Number(part(i).real(), IsComplex(dtype) ? part(i).real() : 0);
  };
  const Tensor* a = trial.In("a", {1, m, k}, dtype, values);
  const Tensor* b = trial.In("b", {1, k, n}, dtype, values);
  const Tensor* bias = trial.OneIn(2) ? trial.In("bias", {1, m, n}, dtype, values) : nullptr;
  const Tensor* out = trial.Out("out", {1, m, n}, dtype);
  if (!trial.Run(&TenonKernels::matmul, {0, out, a, b, bias, 1, bias ? 1.0 : 0.0})) return;
  trial.Expect(out, [&](int64_t i) {
    Number sum = bias ? bias->at(i) : 0;
    for (int64_t j = 0; j < k; ++j) sum += a->at(i / n * k + j) * b->at(j * n + i % n);
    return sum;
  });
}

void BatchedMatmul(Trial& trial) {
  const auto size = [&] { return trial.Pick({1, 2, 5, 9}); };
  Matmul(trial, {65, size(), size(), size()}, trial.AnyFloat());
}

// Long enough in each dimension to cross a blocked implementation's tiles.
void LargeMatmul(Trial& trial) {
  if (trial.number == 0) return Matmul(trial, {1, 2049, 2050, 1}, TENON_BFLOAT16);
  constexpr std::array<int64_t, 4> kSizes[] = {{2, 70, 45, 530}, {1, 300, 470, 3}, {1, 1, 300, 700},
                                               {1, 700, 1, 300}, {2, 4100, 3, 5},  {1, 3, 4097, 5},
                                               {1, 64, 128, 256}};
  Matmul(trial, kSizes[trial.number % std::size(kSizes)], TENON_FLOAT16 + trial.number % 3);
}

void Convolution(bool backward, Trial& trial) {
  const TenonDtype dtype = trial.AnyFloat();
  const int dims = trial.Between(1, 3);
  const int64_t groups = trial.Pick({1, 1, 2, 3}), width = dims < 3 && groups == 1 ? 8 : 2;
  const int64_t batch = backward && trial.OneIn(12) ? 0 : trial.Between(1, 2);
  const int64_t inputs = trial.Pick<int64_t>({1, width}), outputs = trial.Pick<int64_t>({1, width});
  Shape in_shape = {batch, groups * inputs}, out_shape = {batch, groups * outputs};
  Shape weight_shape = {groups * outputs, inputs}, stride, padding, dilation;
  for (int dim = 0; dim < dims; ++dim) {
    stride.push_back(trial.Pick({1, 1, 2, 3}));
    padding.push_back(trial.Pick({0, 1, dims < 3 ? 2 : 0}));
    dilation.push_back(trial.Pick({1, 1, 2}));
    weight_shape.push_back(trial.Between(1, dims < 3 ? 3 : 2));
    const int64_t reach = dilation[dim] * (weight_shape.back() - 1) + 1;
    in_shape.push_back(reach + trial.Between(0, 9 / dims));
    out_shape.push_back((in_shape.back() + 2 * padding[dim] - reach) / stride[dim] + 1);
    trial.Note("stride ", stride[dim], " padding ", padding[dim], " dilation ", dilation[dim]);
  }
  const Values values = trial.Uniforms(-1, 1);
  const Tensor* in = trial.In("in", in_shape, dtype, values);
  const Tensor* weight = trial.In("weight", weight_shape, dtype, values);
  const Tensor* out =
      backward ? trial.In("out", out_shape, dtype, values) : trial.Out("out", out_shape, dtype);
  const Tensor* bias =
      backward || trial.OneIn(2) ? nullptr : trial.In("bias", {out_shape[1]}, dtype, values);
  const int wanted = !backward ? 0 : batch == 0 ? 6 : trial.Between(1, 7);
  const Tensor* grad_in = wanted & 1 ? trial.Out("grad_in", in_shape, dtype) : nullptr;
  const Tensor* grad_weight = wanted & 2 ? trial.Out("grad_weight", weight_shape, dtype) : nullptr;
  const Tensor* grad_bias = wanted & 4 ? trial.Out("grad_bias", {out_shape[1]}, dtype) : nullptr;
  if (!trial.Run(backward ? &TenonKernels::convolution_backward : &TenonKernels::convolution,
                 {0, out, in, weight, bias, stride.data(), padding.data(), dilation.data(), groups,
                  grad_in, grad_weight, grad_bias})) {
    return;
  }

  Reals outs(Count(out_shape)), ins(Count(in_shape)), weights(Count(weight_shape)),
      biases(out_shape[1]);
  const int64_t taps = Count(weight_shape) / weight_shape[0];
  for (int64_t o = 0; o < std::ssize(outs); ++o) {
    const Shape place = Coordinates(o, out_shape);
    const Real grad = backward ? out->real(o) : 0;
    outs[o] = bias ? bias->real(place[1]) : 0;
    biases[place[1]] += grad;
    for (int64_t w = place[1] * taps; w < (place[1] + 1) * taps; ++w) {
      Shape at = Coordinates(w, weight_shape);
      at[0] = place[0];
      at[1] += place[1] / outputs * inputs;
      bool inside = true;
      for (int dim = 0; dim < dims; ++dim) {
        at[dim + 2] = place[dim + 2] * stride[dim] + at[dim + 2] * dilation[dim] - padding[dim];
        inside &= 0 <= at[dim + 2] && at[dim + 2] < in_shape[dim + 2];
      }
      if (!inside) continue;
      const int64_t i = IndexOf(at, in_shape);
      outs[o] += in->real(i) * weight->real(w);
      ins[i] += grad * weight->real(w);
      weights[w] += grad * in->real(i);
    }
  }
  const Slack slack = {Widened(dtype), 512};
  trial.Expect(backward ? nullptr : out, From(outs), slack);
  trial.Expect(grad_in, From(ins), slack);
  trial.Expect(grad_weight, From(weights), slack);
  trial.Expect(grad_bias, From(biases), slack);
}

void Attention(bool backward, Trial& trial) {
  const TenonDtype dtype = trial.AnyFloat();
  const bool usual = trial.OneIn(5);  // The sizes that fused implementations take.
  const int64_t batch = trial.Between(1, 2), groups = trial.Between(1, 2);
  const int64_t share = trial.Between(1, 2), heads = groups * share;
  const int64_t queries = usual ? 32 : trial.Pick({1, 3, 17});
  const int64_t keys = usual ? 32 : trial.Pick({backward ? 2 : 0, 1, 3, 17, 70});
  const int64_t width = usual ? 32 : trial.Pick({1, 4, 9}), depth = usual ? 32 : trial.Pick({1, 8});
  const double scale = trial.Pick({1.0, 1.5}) / std::sqrt(width);
  const int32_t causal = trial.OneIn(2);
  trial.Note("scale ", scale, ", causal ", causal);
  const Values values = trial.Uniforms(-1, 1);
  const Tensor* query = trial.In("query", {batch, heads, queries, width}, dtype, values);
  const Tensor* key = trial.In("key", {batch, groups, keys, width}, dtype, values);
  const Tensor* value = trial.In("value", {batch, groups, keys, depth}, dtype, values);
  const Tensor* mask = trial.OneIn(2)
                           ? nullptr
                           : trial.In("mask", {batch, heads, queries, keys},
                                      trial.Pick<TenonDtype>({dtype, dtype, TENON_FLOAT32}),
                                      trial.Sprinkled(values, 3, {-INFINITY}));
  const int64_t rows = batch * heads * queries;
  const auto key_row = [&](int64_t row, int64_t s) { return row / queries / share * keys + s; };
  Reals weights(rows * keys), outs(rows * depth), logs(rows);
  for (int64_t row = 0; row < rows; ++row) {
    Real total = 0;
    for (int64_t s = 0; s < keys && (!causal || s <= row % queries); ++s) {
      Real score = mask ? mask->real(row * keys + s) : 0;
      for (int64_t e = 0; e < width; ++e) {
        score += scale * query->real(row * width + e) * key->real(key_row(row, s) * width + e);
      }
      total += weights[row * keys + s] = std::exp(score);
    }
    if (total == 0) continue;
    logs[row] = std::log(total);
    for (int64_t s = 0; s < keys; ++s) {
      const Real weight = weights[row * keys + s] /= total;
      for (int64_t v = 0; v < depth; ++v) {
        outs[row * depth + v] += weight * value->real(key_row(row, s) * depth + v);
      }
    }
  }
  const Shape shape = {batch, heads, queries, depth};
  const Tensor* out = trial.Out("out", shape, dtype, backward ? From(outs) : nullptr);
  const Tensor* logsumexp = trial.Out("logsumexp", {batch, heads, queries}, Widened(dtype),
                                      backward ? From(logs) : nullptr);
  TenonAttention call = {0, out, query, key, value, mask, logsumexp, scale, causal};
  const Slack close = {Widened(dtype), 512};
  if (!backward) {
    if (!trial.Run(&TenonKernels::attention, call)) return;
    trial.Expect(logsumexp, From(logs), close);
    // Fused implementations round the softmax to 16 bits before they multiply by the values.
    return trial.Expect(out, From(outs),
                        IsHalf(dtype) && !trial.session.strict ? Slack{dtype, 2} : close);
  }

  const Tensor* grad_out = trial.In("grad_out", shape, dtype, values);
  const Tensor* grads[] = {trial.Out("grad_query", query->sizes, dtype),
                           trial.Out("grad_key", key->sizes, dtype),
                           trial.Out("grad_value", value->sizes, dtype)};
  call.grad_out = grad_out;
  call.grad_query = grads[0];
  call.grad_key = grads[1];
  call.grad_value = grads[2];
  if (!trial.Run(&TenonKernels::attention_backward, call)) return;
  Reals of_query(query->values.size()), of_key(key->values.size()), of_value(value->values.size());
  for (int64_t pair = 0; pair < rows * keys; ++pair) {
    const int64_t row = pair / keys, other = key_row(row, pair % keys);
    Real of_score = 0;
    for (int64_t v = 0; v < depth; ++v) {
      const Real grad = weights[pair] * grad_out->real(row * depth + v);
      of_value[other * depth + v] += grad;
      of_score += grad * (value->real(other * depth + v) - outs[row * depth + v]);
    }
    for (int64_t e = 0; e < width; ++e) {
      of_query[row * width + e] += scale * of_score * key->real(other * width + e);
      of_key[other * width + e] += scale * of_score * query->real(row * width + e);
    }
  }
  // The kernel starts from an `out` that is already rounded.
  const Slack slack = IsHalf(dtype) ? Slack{dtype, 8} : close;
  trial.Expect(grads[0], From(of_query), slack);
  trial.Expect(grads[1], From(of_key), slack);
  trial.Expect(grads[2], From(of_value), slack);
}

}  // namespace

Checks ProductChecks() {
  return {
      Trials("kernel.matmul.small", 1000, SmallMatmul),
      Trials("kernel.matmul.whole_and_complex", 60, WholeOrComplexMatmul),
      Trials("kernel.matmul.batched", 300, BatchedMatmul),
      Trials("kernel.matmul.large", 43, LargeMatmul),
      Trials("kernel.convolution", 80, std::bind_front(Convolution, false)),
      Trials("kernel.convolution_backward", 80, std::bind_front(Convolution, true)),
      Trials("kernel.attention", 80, std::bind_front(Attention, false)),
      Trials("kernel.attention_backward", 80, std::bind_front(Attention, true)),
  };
}

}  // namespace tenon::conformance
