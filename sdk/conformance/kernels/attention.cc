// The attention kernel and its backward pass.
#include <algorithm>
#include <cmath>

#include "sdk/conformance/kernels/philox.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

// What a check is about. One of ABI 1.1's additions also brings each of the others now and then.
enum class Subject { kPlain, kWindow, kSequences, kDropout };

// Which keys a query sees, and what dropout does to their weights.
class Pattern {
 public:
  Pattern(TestCase& test, Subject subject, const Shape& scores, bool packed, TenonAttention& call)
      : call_(call), query_starts_{0, scores[2]}, key_starts_{0, scores[3]} {
    if (subject == Subject::kPlain) return;
    call.lower_right = test.OneIn(2);
    test.Note("lower_right ", call.lower_right);
    if (test.OneIn(subject == Subject::kWindow ? 2 : 4)) AddWindow(test, scores[2] + scores[3]);
    if (packed) AddSequences(test);
    if (subject == Subject::kDropout || test.OneIn(4)) AddDropout(test, scores);
  }
  Pattern(const Pattern&) = delete;
  Pattern& operator=(const Pattern&) = delete;

  bool Sees(int64_t query, int64_t key) const {
    const auto n = std::ranges::upper_bound(query_starts_, query) - query_starts_.begin() - 1;
    const int64_t diagonal = call_.lower_right ? query - query_starts_[n + 1] + key_starts_[n + 1]
                                               : query - query_starts_[n] + key_starts_[n];
    return key >= key_starts_[n] && key < key_starts_[n + 1] &&
           (!call_.causal || key <= diagonal) &&
           (!call_.window || (key >= diagonal + window_.low && key <= diagonal + window_.high));
  }
  // Of a score, by its number in row-major order.
  Real Factor(int64_t score) const {
    if (call_.dropout == nullptr) return 1;
    const bool kept = kept_ != nullptr
                          ? kept_->real(score) != 0
                          : RandomWord(seed_, offset_ + score, 0) < dropout_.keep * 0x1p32L;
    return kept ? 1 / Real{dropout_.keep} : 0;
  }

 private:
  void AddWindow(TestCase& test, int64_t limit) {
    const auto edge = [&] {
      const int64_t near = test.Pick<int64_t>({-limit, -20, -3, -1, 0, 0, 2, 20, limit});
      return std::clamp(near, -limit, limit);
    };
    const auto [low, high] = std::minmax({edge(), edge()});
    window_ = {sizeof(window_), low, high};
    call_.window = &window_;
    test.Note("window ", low, " to ", high);
  }

  void AddSequences(TestCase& test) {
    const int64_t count = test.Between(1, 4);
    for (Shape* starts : {&query_starts_, &key_starts_}) {
      for (int64_t n = 1; n < count; ++n) starts->push_back(test.Between(0, (*starts)[1]));
      std::ranges::sort(*starts);
    }
    for (int64_t n = 1; n < count; ++n) {
      test.Note("a sequence from query ", query_starts_[n], " and key ", key_starts_[n]);
    }
    sequences_ = {sizeof(sequences_), count, query_starts_.data(), key_starts_.data()};
    call_.sequences = &sequences_;
  }

  void AddDropout(TestCase& test, const Shape& scores) {
    dropout_ = {sizeof(dropout_), test.Pick({0.5, 0.9, 1.0})};
    call_.dropout = &dropout_;
    test.Note("keep ", dropout_.keep);
    if (test.OneIn(3)) {
      dropout_.kept = kept_ = test.In("kept", scores, TENON_BOOL, test.Integers(0, 1));
      return;
    }
    const Tensor* seed = test.In("seed", {}, TENON_INT64, test.AnyValues(TENON_INT64));
    seed_ = static_cast<int64_t>(seed->real(0));
    offset_ = 4 * test.Pick<uint64_t>({0, 12345, 0xffff'fffe});
    dropout_.seed = seed;
    dropout_.offset = test.In("offset", {}, TENON_INT64, From({static_cast<Real>(offset_)}));
    test.Note("seed ", seed_, ", offset ", offset_);
  }

  TenonAttention& call_;
  Shape query_starts_, key_starts_;
  TenonWindow window_{};
  TenonSequences sequences_{};
  TenonDropout dropout_{};
  const Tensor* kept_ = nullptr;
  uint64_t seed_ = 0, offset_ = 0;
};

void Attention(Subject subject, bool backward, TestCase& test) {
  const bool plain = subject == Subject::kPlain;
  Need(plain || test.session.tables.abi_minor >= 1 || !test.session.has_own_kernels(),
       "needs ABI 1.1");
  const bool packed = subject == Subject::kSequences || (!plain && test.OneIn(4));
  const TenonDtype dtype = test.AnyFloat();
  const bool usual = test.OneIn(5);  // The sizes that fused implementations take.
  const int64_t batch = packed ? 1 : test.Between(1, 2), groups = test.Between(1, 2);
  const int64_t share = test.Between(1, 2), heads = groups * share;
  const int64_t queries = usual ? 32 : test.Pick({1, plain ? 3 : 140, 17});
  const int64_t keys = usual ? 32 : test.Pick({backward ? 2 : 0, 1, 3, 17, 70});
  const int64_t width = usual ? 32 : test.Pick({1, 4, 9}), depth = usual ? 32 : test.Pick({1, 8});
  const double scale = test.Pick({1.0, 1.5}) / std::sqrt(width);
  const int32_t causal = test.OneIn(2);
  test.Note("scale ", scale, ", causal ", causal);
  const Values values = test.Uniforms(-1, 1);
  const Tensor* query = test.In("query", {batch, heads, queries, width}, dtype, values);
  const Tensor* key = test.In("key", {batch, groups, keys, width}, dtype, values);
  const Tensor* value = test.In("value", {batch, groups, keys, depth}, dtype, values);
  const Tensor* mask = packed || test.OneIn(2)
                           ? nullptr
                           : test.In("mask", {batch, heads, queries, keys},
                                     test.Pick<TenonDtype>({dtype, dtype, TENON_FLOAT32}),
                                     test.WithSpecials(values, 3, {-INFINITY}));
  TenonAttention call = {0, nullptr, query, key, value, mask, nullptr, scale, causal};
  const Pattern pattern(test, subject, {batch, heads, queries, keys}, packed, call);
  const int64_t rows = batch * heads * queries;
  const auto key_row = [&](int64_t row, int64_t s) { return row / queries / share * keys + s; };
  Reals weights(rows * keys), outs(rows * depth), logs(rows);
  for (int64_t row = 0; row < rows; ++row) {
    Real total = 0;
    for (int64_t s = 0; s < keys; ++s) {
      if (!pattern.Sees(row % queries, s)) continue;
      Real score = mask ? mask->real(row * keys + s) : 0;
      for (int64_t e = 0; e < width; ++e) {
        score += scale * query->real(row * width + e) * key->real(key_row(row, s) * width + e);
      }
      total += weights[row * keys + s] = std::exp(score);
    }
    if (total == 0) continue;
    logs[row] = std::log(total);
    for (int64_t s = 0; s < keys; ++s) {
      const Real weight = (weights[row * keys + s] /= total) * pattern.Factor(row * keys + s);
      for (int64_t v = 0; v < depth; ++v) {
        outs[row * depth + v] += weight * value->real(key_row(row, s) * depth + v);
      }
    }
  }
  const Shape shape = {batch, heads, queries, depth};
  const Tensor* out = test.Out("out", shape, dtype, backward ? From(outs) : nullptr);
  const Tensor* logsumexp = test.Out("logsumexp", {batch, heads, queries}, Widened(dtype),
                                     backward ? From(logs) : nullptr);
  call.out = out;
  call.logsumexp = logsumexp;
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
    const Real factor = pattern.Factor(pair);
    Real of_score = 0;
    for (int64_t v = 0; v < depth; ++v) {
      const Real grad = weights[pair] * grad_out->real(row * depth + v);
      of_value[other * depth + v] += factor * grad;
      of_score += grad * (factor * value->real(other * depth + v) - outs[row * depth + v]);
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
  Checks checks;
  for (const bool backward : {false, true}) {
    const auto add = [&](const char* name, int count, Subject subject) {
      checks.push_back(KernelCheck(Join("kernel.attention", backward ? "_backward" : "", name),
                                   count, std::bind_front(Attention, subject, backward)));
    };
    add("", 80, Subject::kPlain);
    add(".window", 24, Subject::kWindow);
    add(".sequences", 24, Subject::kSequences);
    add(".dropout", 24, Subject::kDropout);
  }
  return checks;
}

}  // namespace tenon::conformance
