// The attention kernel and its backward pass.
#include <cmath>

#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

void Attention(bool backward, TestCase& test) {
  const TenonDtype dtype = test.AnyFloat();
  const bool usual = test.OneIn(5);  // The sizes that fused implementations take.
  const int64_t batch = test.Between(1, 2), groups = test.Between(1, 2);
  const int64_t share = test.Between(1, 2), heads = groups * share;
  const int64_t queries = usual ? 32 : test.Pick({1, 3, 17});
  const int64_t keys = usual ? 32 : test.Pick({backward ? 2 : 0, 1, 3, 17, 70});
  const int64_t width = usual ? 32 : test.Pick({1, 4, 9}), depth = usual ? 32 : test.Pick({1, 8});
  const double scale = test.Pick({1.0, 1.5}) / std::sqrt(width);
  const int32_t causal = test.OneIn(2);
  test.Note("scale ", scale, ", causal ", causal);
  const Values values = test.Uniforms(-1, 1);
  const Tensor* query = test.In("query", {batch, heads, queries, width}, dtype, values);
  const Tensor* key = test.In("key", {batch, groups, keys, width}, dtype, values);
  const Tensor* value = test.In("value", {batch, groups, keys, depth}, dtype, values);
  const Tensor* mask = test.OneIn(2) ? nullptr
                                     : test.In("mask", {batch, heads, queries, keys},
                                               test.Pick<TenonDtype>({dtype, dtype, TENON_FLOAT32}),
                                               test.WithSpecials(values, 3, {-INFINITY}));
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
  const Tensor* out = test.Out("out", shape, dtype, backward ? From(outs) : nullptr);
  const Tensor* logsumexp = test.Out("logsumexp", {batch, heads, queries}, Widened(dtype),
                                     backward ? From(logs) : nullptr);
  TenonAttention call = {0, out, query, key, value, mask, logsumexp, scale, causal};
  const Tolerance close = {Widened(dtype), 512};
  if (!backward) {
    if (!test.Run(&TenonKernels::attention, call)) return;
    test.Expect(logsumexp, From(logs), close);
    // Fused implementations round the softmax to 16 bits before they multiply by the values.
    return test.Expect(out, From(outs),
                       IsHalf(dtype) && !test.session.strict ? Tolerance{dtype, 2} : close);
  }

  const Tensor* grad_out = test.In("grad_out", shape, dtype, values);
  const Tensor* grads[] = {test.Out("grad_query", query->sizes, dtype),
                           test.Out("grad_key", key->sizes, dtype),
                           test.Out("grad_value", value->sizes, dtype)};
  call.grad_out = grad_out;
  call.grad_query = grads[0];
  call.grad_key = grads[1];
  call.grad_value = grads[2];
  if (!test.Run(&TenonKernels::attention_backward, call)) return;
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
  const Tolerance tolerance = IsHalf(dtype) ? Tolerance{dtype, 8} : close;
  test.Expect(grads[0], From(of_query), tolerance);
  test.Expect(grads[1], From(of_key), tolerance);
  test.Expect(grads[2], From(of_value), tolerance);
}

}  // namespace

Checks AttentionChecks() {
  return {
      KernelCheck("kernel.attention", 80, std::bind_front(Attention, false)),
      KernelCheck("kernel.attention_backward", 80, std::bind_front(Attention, true)),
  };
}

}  // namespace tenon::conformance
