// Attention. cuDNN's fused kernels take 16-bit calls with no mask. The rest is composed from matrix
// products in float32 or float64, on a bounded tile of the scores at a time.
#include "drivers/common/attention.h"
#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/cudnn.h"
#include "drivers/cuda/kernels/support/layout.cuh"
#include "drivers/cuda/kernels/support/team.cuh"

namespace tenon::cuda {
namespace {

constexpr int64_t kMostScores = kBusyThreads * 256;

bool RunFused(Call& call, const TenonAttention& args, bool backward) {
  const Tensor query = args.query, value = args.value, logsumexp = args.logsumexp;
  const int64_t queries = query.shape[2], keys = value.shape[2];
  const auto fits = [](int64_t depth) { return depth % 8 == 0 && depth <= 256; };
  if (!IsHalf(query.dtype) || args.mask != nullptr || !(args.scale > 0) || queries == 1 ||
      keys == 1 || (args.causal != 0 && queries != keys) || !fits(query.shape[3]) ||
      !fits(value.shape[3])) {
    return false;
  }
  // Everything is brought to [B,L,H,E] order, which is how a model's projections leave it. Inputs
  // may have gaps, as the thirds of one projection do.
  const Dims by_position = {0, 2, 1, 3};
  const auto dense = [&](const Tensor& in) { return call.DenseInput(in, in.dtype, by_position); };
  const auto spaced = [&](const Tensor& in) {
    const Dims &shape = in.shape, &strides = in.strides;
    const bool ordered = strides[3] == 1 && strides[1] >= shape[3] &&
                         strides[2] >= strides[1] * shape[1] && strides[0] >= strides[2] * shape[2];
    return ordered && in.IsAligned(16) && (strides[0] | strides[1] | strides[2]) % 8 == 0
               ? in
               : dense(in);
  };
  std::vector<std::pair<Tensor, Tensor>> copies;
  const auto result = [&](const Tensor& out, const Dims& order) {
    const Dims strides = DenseStrides(out.shape, order);
    if (out.HasStrides(strides) && out.IsAligned(16)) return out.As(out.shape, strides);
    return copies.emplace_back(out, call.Scratch(out.dtype, out.shape, order)).second;
  };
  Tensor stats = logsumexp;
  stats.shape.push_back(1);
  stats.strides.push_back(1);
  AttentionPass pass{
      .query = spaced(query),
      .key = spaced(args.key),
      .value = spaced(value),
      .out = backward ? dense(args.out) : result(args.out, by_position),
      .logsumexp = backward ? call.DenseInput(stats, stats.dtype) : result(stats, {}),
      .scale = static_cast<float>(args.scale),
      .causal = args.causal != 0};
  if (backward) {
    pass.grad_out = dense(args.grad_out);
    pass.grad_query = result(args.grad_query, by_position);
    pass.grad_key = result(args.grad_key, by_position);
    pass.grad_value = result(args.grad_value, by_position);
  }
  if (!AttendOnDnn(call, pass)) return false;
  for (const auto& [to, from] : copies) CopyBits(call, to, from);
  return true;
}

// Some queries of some key heads. The queries of all the heads that share a key head count as one
// matrix, so the keys' gradients are summed over those heads by the product itself.
struct Tile {
  // The query's number in [B,H,L], for a row of the tile.
  TENON_INLINE int64_t QueryOf(int64_t row) const {
    return (first_head + row / rows) * all_rows + first_row + row % rows;
  }
  Tensor Keys(const Tensor& all) const { return all.Narrowed(0, first_head, heads); }
  Tensor Queries(const Tensor& all) const { return Keys(all).Narrowed(1, first_row, rows); }

  int64_t first_head, heads, first_row, rows, all_rows;
};

template <typename T>
struct Scores {
  struct Row {
    TENON_INLINE T operator[](int64_t key) const {
      if (key >= visible) return -INFINITY;
      return mask ? values[key] + mask.Get<T>(key) : values[key];
    }

    T* values;
    StridedSpan mask, logsumexp;
    int64_t visible;
  };

  TENON_INLINE Row RowOf(int64_t row) const {
    const int64_t query = tile.QueryOf(row);
    const Offsets<2> at = layout.Find(query);
    return {values + row * keys, mask.From(at[0]), logsumexp.From(at[1]),
            causal ? query % queries + 1 : keys};
  }

  T* values;
  Tile tile;
  Layout<2> layout;  // Of the mask's rows and logsumexp.
  StridedSpan mask, logsumexp;
  int64_t queries, keys;
  bool causal;
};

// Turns scores into probabilities.
template <typename T>
struct SoftmaxOfScores {
  __device__ void operator()(const Team& team, int64_t number) const {
    const auto row = scores.RowOf(number);
    T largest = -INFINITY, sum = 0;
    for (int64_t key = team.rank; key < scores.keys; key += team.size) {
      largest = Larger(largest, row.values[key] = row[key]);
    }
    largest = team.Reduce(largest, TakesLarger());
    const bool all_masked = largest == -INFINITY;
    for (int64_t key = team.rank; key < scores.keys; key += team.size) {
      sum += row.values[key] = all_masked ? 0 : std::exp(row.values[key] - largest);
    }
    sum = team.Reduce(sum, Adds());
    for (int64_t key = team.rank; key < scores.keys && !all_masked; key += team.size) {
      row.values[key] /= sum;
    }
    if (team.rank == 0) row.logsumexp.Put(0, all_masked ? T(0) : largest + std::log(sum));
  }

  Scores<T> scores;
};

// Turns scores into probabilities, and their gradients into the scores'.
template <typename T>
struct SoftmaxOfScoresBackward {
  __device__ void operator()(const Team& team, int64_t number) const {
    const auto row = scores.RowOf(number);
    const int64_t start = scores.tile.QueryOf(number) * width;
    T along_out = 0;
    for (int64_t i = team.rank; i < width; i += team.size) {
      along_out += out[start + i] * grad_out[start + i];
    }
    along_out = team.Reduce(along_out, Adds());
    const T logsumexp = row.logsumexp.template Get<T>();
    T* own_grads = grads + number * scores.keys;
    for (int64_t key = team.rank; key < scores.keys; key += team.size) {
      const T probability = row.values[key] = std::exp(row[key] - logsumexp);
      own_grads[key] = probability * (own_grads[key] - along_out);
    }
  }

  Scores<T> scores;
  T* grads;
  const T *out, *grad_out;
  int64_t width;
};

template <typename T>
void Compose(Call& call, const TenonAttention& args, bool backward) {
  const Tensor mask = args.mask, logsumexp = args.logsumexp;
  const int64_t heads = args.key->shape[0] * args.key->shape[1], keys = args.key->shape[2];
  const auto by_key_head = [&](const Tensor& dense) {
    const Dims shape = {heads, dense.count() / heads / dense.shape[3], dense.shape[3]};
    return dense.As(shape, DenseStrides(shape));
  };
  const auto input = [&](const Tensor& in) {
    return by_key_head(call.DenseInput(in, kDtypeOf<T>));
  };
  const auto output = [&](const Tensor& out) {
    return by_key_head(call.DenseOutput(out, kDtypeOf<T>));
  };
  const auto values = [](const Tensor& tensor) { return reinterpret_cast<T*>(tensor.data); };
  const Tensor q = input(args.query), k = input(args.key), v = input(args.value);
  const Tensor out = backward ? input(args.out) : output(args.out);

  const int64_t all_rows = q.shape[1];
  const int64_t most_rows = std::clamp<int64_t>(kMostScores / keys, 1, all_rows);
  const int64_t most_heads = std::clamp<int64_t>(kMostScores / (keys * all_rows), 1, heads);
  const Tensor score_memory = call.Scratch(kDtypeOf<T>, {most_heads, most_rows, keys});
  Tensor grad_memory, grad_out, grad_q, grad_k, grad_v;
  if (backward) {
    grad_memory = call.Scratch(kDtypeOf<T>, score_memory.shape);
    grad_out = input(args.grad_out);
    grad_q = output(args.grad_query);
    grad_k = output(args.grad_key);
    grad_v = output(args.grad_value);
  }
  Scores<T> scores{.values = values(score_memory),
                   .layout = Layout<2>::Of(logsumexp.shape, {&mask.strides, &logsumexp.strides},
                                           Order::kRowMajor),
                   .mask = StridedSpan::Of(mask, mask ? mask.strides[3] : 0),
                   .logsumexp = StridedSpan::Of(logsumexp),
                   .queries = args.query->shape[2],
                   .keys = keys,
                   .causal = args.causal != 0};

  for (int64_t head = 0; head < heads; head += most_heads) {
    for (int64_t row = 0; row < all_rows; row += most_rows) {
      const Tile tile = scores.tile = {head, std::min(most_heads, heads - head), row,
                                       std::min(most_rows, all_rows - row), all_rows};
      const Dims shape = {tile.heads, tile.rows, keys};
      const Tensor p = score_memory.As(shape, DenseStrides(shape));
      RunGemm(call, {p, tile.Queries(q), tile.Keys(k).Transposed(1, 2), {}, args.scale});
      if (!backward) {
        ForEachInTeams(call, tile.heads * tile.rows, TeamFor(keys), SoftmaxOfScores<T>{scores});
        RunGemm(call, {tile.Queries(out), p, tile.Keys(v)});
        continue;
      }
      const Tensor g = grad_memory.As(shape, p.strides);
      RunGemm(call, {g, tile.Queries(grad_out), tile.Keys(v).Transposed(1, 2)});
      ForEachInTeams(
          call, tile.heads * tile.rows, TeamFor(keys),
          SoftmaxOfScoresBackward<T>{scores, values(g), values(out), values(grad_out), v.shape[2]});
      const Tensor for_k = tile.Keys(grad_k), for_v = tile.Keys(grad_v);
      const double earlier = row == 0 ? 0 : 1;
      RunGemm(call, {tile.Queries(grad_q), g, tile.Keys(k), {}, args.scale});
      RunGemm(call, {for_k, g.Transposed(1, 2), tile.Queries(q), for_k, args.scale, earlier});
      RunGemm(call, {for_v, p.Transposed(1, 2), tile.Queries(grad_out), for_v, 1, earlier});
    }
  }
}

bool Attend(Call& call, const TenonAttention& args, bool backward) {
  if (drivers::UsesAdditions(drivers::Complete(&args))) return false;
  for (const Tensor tensor : {args.query, args.key, args.value}) {
    if (!IsFloating(tensor.dtype) || tensor.dtype != args.out->dtype || tensor.count() == 0) {
      return false;
    }
  }
  if (!RunFused(call, args, backward)) {
    TENON_IN_FLOATING(args.query->dtype, Compose, call, args, backward);
  }
  return true;
}

}  // namespace

bool Attention(Call& call, const TenonAttention& args) { return Attend(call, args, false); }

bool AttentionBackward(Call& call, const TenonAttention& args) {
  return args.grad_query != nullptr && args.grad_key != nullptr && args.grad_value != nullptr &&
         Attend(call, args, true);
}

}  // namespace tenon::cuda
