#include "drivers/common/attention.h"

#include <cmath>
#include <limits>
#include <numeric>

#include "drivers/common/philox.h"
#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"
#include "drivers/sim/runtime/context.h"

namespace tenon::sim {
namespace {

double Dot(const double* x, const double* y, int64_t length) {
  return std::inner_product(x, x + length, y, 0.0);
}

void CheckAdditions(const TenonAttention& args, int64_t queries, int64_t keys) {
  if (const TenonWindow* window = args.window) {
    Require(-(queries + keys) <= window->low && window->low <= window->high &&
                window->high <= queries + keys,
            "Attention's window is empty or out of range.");
  }
  if (const TenonSequences* packed = args.sequences) {
    const auto spans = [&](const int64_t* starts, int64_t length) {
      return starts[0] == 0 && starts[packed->count] == length &&
             std::is_sorted(starts, starts + packed->count + 1);
    };
    Require(args.query->shape[0] == 1 && args.mask == nullptr && packed->count > 0 &&
                spans(packed->query_starts, queries) && spans(packed->key_starts, keys),
            "Attention's sequences do not fit its tensors.");
  }
  if (const TenonDropout* dropout = args.dropout) {
    const bool given = dropout->kept != nullptr;
    Require(0 < dropout->keep && dropout->keep <= 1 && given == (dropout->seed == nullptr) &&
                given == (dropout->offset == nullptr),
            "Dropout needs a probability, and either a mask or a seed and an offset.");
  }
}

// What attention's two kernels share. A row is one query of one head.
struct Heads {
  Heads(Kernel& kernel, const TenonAttention& args)
      : query(kernel.In(args.query)),
        key(kernel.In(args.key)),
        value(kernel.In(args.value)),
        scale(args.scale) {
    const Dims &q = query.shape, &k = key.shape, &v = value.shape;
    Require(q.size() == 4 && k.size() == 4 && v.size() == 4 && q[0] == k[0] && k[1] > 0 &&
                q[1] % k[1] == 0 && q[3] == k[3] && std::equal(k.begin(), k.end() - 1, v.begin()),
            "Attention's shapes do not fit.");
    rows = q[0] * q[1] * q[2], keys = k[2], depth = q[3], value_depth = v[3];
    mask = kernel.In(args.mask, RowsOf({keys}));
    CheckAdditions(args, q[2], keys);
    for (const drivers::Sequence& each : drivers::SequencesOf(args, q[2], keys)) {
      for (int64_t l = 0; l < each.queries.size(); ++l) {
        const drivers::Range within = each.KeysSeen(l);
        seen.push_back({each.keys.begin + within.begin, each.keys.begin + within.end});
      }
    }
    if (args.dropout == nullptr) return;
    keep = args.dropout->keep;
    kept = kernel.In(args.dropout->kept, RowsOf({keys}));
    seed = kernel.In(args.dropout->seed, {});
    offset = kernel.In(args.dropout->offset, {});
  }

  Dims RowsOf(const Dims& tail) const {
    Dims shape(query.shape.begin(), query.shape.end() - 1);
    for (const int64_t size : tail) shape.push_back(size);
    return shape;
  }
  drivers::Range Seen(int64_t row) const { return seen[row % query.shape[2]]; }
  // The first that the row sees, among the keys of all heads.
  int64_t FirstKey(int64_t row) const {
    return row / query.shape[2] / (query.shape[1] / key.shape[1]) * keys + Seen(row).begin;
  }
  // The row's masked scores for the keys that it sees.
  std::vector<double> Scores(int64_t row, const std::vector<double>& q,
                             const std::vector<double>& k) const {
    const int64_t first = row * keys + Seen(row).begin, count = Seen(row).size();
    std::vector<double> scores =
        mask ? mask.Read<double>(first, count) : std::vector<double>(count);
    for (int64_t s = 0; s < count; ++s) {
      scores[s] +=
          scale * Dot(q.data() + row * depth, k.data() + (FirstKey(row) + s) * depth, depth);
    }
    return scores;
  }
  // What dropout multiplies their weights by.
  std::vector<double> Factors(int64_t row) const {
    const int64_t first = row * keys + Seen(row).begin, count = Seen(row).size();
    std::vector<double> factors =
        kept ? kept.Read<double>(first, count) : std::vector<double>(count, 1);
    if (seed) {
      const uint64_t bits = seed.Read<int64_t>()[0], start = offset.Read<int64_t>()[0];
      Require(start % 4 == 0, "A random offset must be a multiple of 4.");
      for (int64_t s = 0; s < count; ++s) {
        factors[s] = drivers::RandomWord(bits, start + first + s, 0) < keep * 0x1p32 ? 1 : 0;
      }
    }
    for (double& factor : factors) factor /= keep;
    return factors;
  }

  View query, key, value, mask, kept, seed, offset;
  double scale, keep = 1;
  std::vector<drivers::Range> seen;  // By each query.
  int64_t rows, keys, depth, value_depth;
};

}  // namespace

// Sim takes every call. A driver with limits would test them here and in its kernels.
TenonStatus TakesAttention(TenonContext* context, const TenonLaunch* launch,
                           const TenonAttention* args) {
  context->CheckDevice(launch->device);
  Require(launch->stream == nullptr, "A question has a stream.");
  Require(args->out && args->query && args->key && args->value && args->logsumexp,
          "A question lacks one of attention's tensors.");
  for (const TenonTensor* tensor :
       {args->out, args->query, args->key, args->value, args->mask, args->logsumexp, args->grad_out,
        args->grad_query, args->grad_key, args->grad_value}) {
    if (tensor == nullptr) continue;
    Require(tensor->data->device == launch->device && tensor->data->memory == nullptr &&
                tensor->data->address == nullptr,
            "A question's tensor has memory, or is on another device.");
  }
  return TENON_OK;
}

TenonStatus Attention(TenonContext* context, const TenonLaunch* launch,
                      const TenonAttention* args) {
  Kernel kernel(context, launch);
  const Heads heads(kernel, drivers::Complete(args, context->settings.abi_minor));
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
      const std::vector<double> factors = heads.Factors(row);
      for (int64_t s = 0; s < std::ssize(scores); ++s) {
        AddScaled(&result[row * depth], scores[s] / sum * factors[s],
                  &v[(heads.FirstKey(row) + s) * depth], depth);
      }
    }
    out.Write(result);
    logsumexp.Write(logs);
  });
}

TenonStatus AttentionBackward(TenonContext* context, const TenonLaunch* launch,
                              const TenonAttention* args) {
  Kernel kernel(context, launch);
  const Heads heads(kernel, drivers::Complete(args, context->settings.abi_minor));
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
      const std::vector<double> scores = heads.Scores(row, q, k), factors = heads.Factors(row);
      const double* grad = &dy[row * width];
      const double along_result = Dot(grad, &y[row * width], width);
      for (int64_t s = 0; s < std::ssize(scores); ++s) {
        const int64_t key = heads.FirstKey(row) + s;
        const double share = std::exp(scores[s] - logs[row]);
        const double slope =
            heads.scale * share * (factors[s] * Dot(grad, &v[key * width], width) - along_result);
        AddScaled(&dv[key * width], share * factors[s], grad, width);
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
