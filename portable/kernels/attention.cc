// Attention by blocks of queries. Only one block's scores exist at a time, so memory is linear in
// the length, and a causal block skips the keys that none of its queries sees.
#include <algorithm>
#include <utility>

#include "portable/general/contract.h"
#include "portable/general/map.h"
#include "portable/general/reduce.h"
#include "portable/kernels/kernels.h"

namespace tenon::portable {
namespace {

// A block has at least this many queries of every head, and more while its scores are few.
constexpr int64_t kLeastQueries = 128, kFewScores = 1 << 20;

// All tensors as [B, G, H / G, length, width], where the keys and values have size 1 in the third.
struct Heads {
  Heads(Call& call, const TenonAttention& args)
      : call(call),
        args(args),
        compute(Wide(args.query->dtype)),
        query(OfQueries(args.query)),
        key(Unsqueezed(args.key, 2)),
        value(Unsqueezed(args.value, 2)),
        logsumexp(Unsqueezed(OfQueries(args.logsumexp), 4)) {
    const int64_t row =
        std::max<int64_t>(drivers::CountOf(With(With(query.shape, 3, 1), 4, keys())), 1);
    block = std::clamp<int64_t>(kFewScores / row / kLeastQueries * kLeastQueries, kLeastQueries,
                                std::max(queries(), kLeastQueries));
  }

  int64_t queries() const { return query.shape[3]; }
  int64_t keys() const { return key.shape[3]; }
  View OfQueries(const TenonTensor* tensor) const { return Split(tensor, 1, args.key->shape[1]); }
  View NewScores() const {
    return call.Scratch(With(With(query.shape, 3, std::min(block, queries())), 4, keys()), compute);
  }

  Call& call;
  const TenonAttention& args;
  TenonDtype compute;
  View query, key, value, logsumexp;
  int64_t block;
};

// Some queries, and the keys that any of them sees.
struct Block {
  Block(const Heads& heads, int64_t first)
      : heads(heads),
        first(first),
        rows(std::min(heads.block, heads.queries() - first)),
        seen(heads.args.causal ? std::min(heads.keys(), first + rows) : heads.keys()),
        shape(With(With(heads.query.shape, 3, rows), 4, seen)),
        kept(With(shape, 4, 1)) {}

  View Rows(const View& view) const { return view.Narrowed(3, first, rows); }
  View Keys(const View& view) const { return view.Narrowed(3, 0, seen); }
  View Within(const View& scratch) const { return scratch.As(shape, drivers::DenseStrides(shape)); }

  // Fills `scores`, and gives the operands that the formulas below share.
  Operands Score(const View& scores) const {
    MatrixProduct(heads.call, scores, Rows(heads.query), Keys(heads.key).Transposed(3, 4),
                  heads.args.scale, Rows(heads.OfQueries(heads.args.mask)).Narrowed(4, 0, seen));
    return {In("score", scores), Position("ahead", shape, {0, 0, 0, -1, 1}),
            Long("reach", heads.args.causal ? first : seen)};
  }

  const Heads& heads;
  int64_t first, rows, seen;
  Dims shape, kept;
};

}  // namespace

void Attention(Call& call, const TenonAttention& args) {
  const Heads heads(call, args);
  const View out = heads.OfQueries(args.out), scratch = heads.NewScores();
  for (int64_t first = 0; first < heads.queries(); first += heads.block) {
    const Block block(heads, first);
    const View scores = block.Within(scratch);
    Operands operands = block.Score(scores);
    // A row with nothing to attend to gets the sum 1, and so the weights and the logsumexp 0.
    const View top = Reduced(call, heads.compute, block.shape, block.kept,
                             {Reducer::kMax, "ahead > reach ? LOWEST : score",
                              "put(out, 0, total == LOWEST ? 0 : total);"},
                             operands);
    operands.push_back(In("top", top));
    Compute(call, heads.compute, scores, "ahead > reach ? 0 : exponential(score - top)", operands);
    const View sum = Reduced(
        call, heads.compute, block.shape, block.kept,
        {Reducer::kSum, "weight",
         "const T sum = total == 0 ? 1 : total; put(out, 0, sum); put(logsumexp, 0, top + "
         "log(sum));"},
        {In("weight", scores), In("top", top), Ref("logsumexp", block.Rows(heads.logsumexp))});
    const View weighted = call.Scratch(block.Rows(out).shape, heads.compute);
    MatrixProduct(call, weighted, scores, block.Keys(heads.value));
    Compute(call, heads.compute, block.Rows(out), "x / y", {In("x", weighted), In("y", sum)});
    for (const View& done : {top, sum, weighted}) call.Release(done);
  }
}

void AttentionBackward(Call& call, const TenonAttention& args) {
  const Heads heads(call, args);
  const View grad = heads.OfQueries(args.grad_out), grad_query = heads.OfQueries(args.grad_query);
  const View along =
      Reduced(call, heads.compute, grad.shape, With(grad.shape, 4, 1), {Reducer::kSum, "x * y"},
              {In("x", grad), In("y", heads.OfQueries(args.out))});
  // The blocks add to these, for each head, in full precision.
  const auto zeros = [&](const View& like) {
    const View sums = call.Scratch(With(like.shape, 2, grad.shape[2]), heads.compute);
    Compute(call, heads.compute, sums, "x", {Number("x", 0)});
    return sums;
  };
  const View of_keys = zeros(heads.key), of_values = zeros(heads.value);
  const View weights_scratch = heads.NewScores(), slopes_scratch = heads.NewScores();
  for (int64_t first = 0; first < heads.queries(); first += heads.block) {
    const Block block(heads, first);
    const View weights = block.Within(weights_scratch), slopes = block.Within(slopes_scratch);
    Operands operands = block.Score(weights);
    MatrixProduct(call, slopes, block.Rows(grad), block.Keys(heads.value).Transposed(3, 4));
    operands.insert(operands.end(),
                    {Ref("weights", weights), Ref("slopes", slopes),
                     In("logsumexp", block.Rows(heads.logsumexp)), In("along", block.Rows(along))});
    Map(call, heads.compute, block.shape,
        {"const T weight = ahead > reach ? 0 : exponential(score - logsumexp); "
         "put(weights, 0, weight); put(slopes, 0, weight * (get(slopes, 0) - along));"},
        operands);
    MatrixProduct(call, block.Rows(grad_query), slopes, block.Keys(heads.key), args.scale);
    MatrixProduct(call, block.Keys(of_keys), slopes.Transposed(3, 4), block.Rows(heads.query),
                  args.scale, block.Keys(of_keys));
    MatrixProduct(call, block.Keys(of_values), weights.Transposed(3, 4), block.Rows(grad), 1,
                  block.Keys(of_values));
  }
  for (const auto& [sums, result] :
       {std::pair(of_keys, args.grad_key), std::pair(of_values, args.grad_value)}) {
    const View out = Unsqueezed(result, 2);
    if (sums.shape == out.shape) {
      Compute(call, heads.compute, out, "x", {In("x", sums)});
    } else {
      Reduce(call, heads.compute, sums.shape, out.shape, {Reducer::kSum, "x"},
             {In("x", sums), Ref("out", out)});
    }
  }
}

}  // namespace tenon::portable
