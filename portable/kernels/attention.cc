// Attention by blocks of queries. Only one block's scores exist at a time, so memory is linear in
// the length, and a block skips the keys that none of its queries sees.
#include "drivers/common/attention.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "portable/general/map.h"
#include "portable/general/reduce.h"
#include "portable/kernels/kernels.h"
#include "portable/kernels/products.h"

namespace tenon::portable {
namespace {

using drivers::Range;

// A block has at least this many queries of every head, and more while its scores are few.
constexpr int64_t kLeastQueries = 128, kFewScores = 1 << 20;
// A large device needs larger blocks, or it waits for their launches.
constexpr int64_t kScoresForEachGroup = 1 << 15;
// Below these, the driver's matmul does not repay the copies of its factors.
constexpr int64_t kLeastRowsForDriver = 16, kLeastScoresForDriver = 1 << 16;

// Some queries of one sequence, and the keys that any of them sees. Its query i sees its keys
// i + low to i + high.
struct Extent {
  Range queries, keys;
  int64_t low, high;
};

std::vector<Extent> Blocks(const Call& call, const TenonAttention& args) {
  const int64_t few =
      std::max(kFewScores, call.serial() ? 0 : kScoresForEachGroup * call.busy_groups());
  const int64_t* shape = args.query->shape;
  std::vector<Extent> blocks;
  for (const drivers::Sequence& each : drivers::SequencesOf(args, shape[2], args.key->shape[2])) {
    const int64_t row = std::max<int64_t>(shape[0] * shape[1] * each.keys.size(), 1);
    const int64_t most = std::max(few / row / kLeastQueries * kLeastQueries, kLeastQueries);
    for (int64_t first = 0; first < each.queries.size(); first += most) {
      const int64_t rows = std::min(most, each.queries.size() - first);
      const Range seen = each.KeysSeen(first, rows);
      blocks.push_back({{each.queries.begin + first, each.queries.begin + first + rows},
                        {each.keys.begin + seen.begin, each.keys.begin + seen.end},
                        each.low + first - seen.begin,
                        each.high + first - seen.begin});
    }
  }
  return blocks;
}

// All tensors as [B, G, H / G, length, width], where the keys and values have size 1 in the third.
struct Heads {
  Heads(const Steps& steps, const TenonAttention& args)
      : steps(steps),
        args(args),
        compute(Wide(args.query->dtype)),
        query(steps.Factor(OfQueries(args.query))),
        key(steps.Factor(Unsqueezed(args.key, 2))),
        value(steps.Factor(Unsqueezed(args.value, 2))),
        logsumexp(Unsqueezed(OfQueries(args.logsumexp), 4)),
        blocks(Blocks(steps.call(), args)) {}

  View OfQueries(const TenonTensor* tensor) const { return Split(tensor, 1, args.key->shape[1]); }
  Dims ScoresShape(int64_t queries, int64_t keys) const {
    return With(With(query.shape, 3, queries), 4, keys);
  }
  // Room for any block's.
  View NewScores() const {
    int64_t most = 1;
    for (const Extent& each : blocks) most = std::max(most, each.queries.size() * each.keys.size());
    return steps.call().Scratch(ScoresShape(1, most), compute);
  }
  void Zero(const View& out) const {
    steps.Add([&](Call& call) { Compute(call, compute, out, "x", {Number("x", 0)}); });
  }

  const Steps& steps;
  const TenonAttention& args;
  TenonDtype compute;
  View query, key, value, logsumexp;
  std::vector<Extent> blocks;
};

struct Block : Extent {
  Block(const Heads& heads, const Extent& extent)
      : Extent(extent),
        heads(heads),
        shape(heads.ScoresShape(queries.size(), keys.size())),
        kept(With(shape, 4, 1)) {}

  View Rows(const View& view) const { return view.Narrowed(3, queries.begin, queries.size()); }
  View Keys(const View& view) const { return view.Narrowed(3, keys.begin, keys.size()); }
  View Pairs(const TenonTensor* all) const {
    return Rows(heads.OfQueries(all)).Narrowed(4, keys.begin, keys.size());
  }
  View Within(const View& scratch) const { return scratch.As(shape, drivers::DenseStrides(shape)); }

  // Fills `scores`, and gives the operands that the formulas below share. One that writes the
  // scores replaces the first, since two pointers to one element keep a loop from being vectorised.
  Operands Score(const View& scores) const {
    const View mask = Pairs(heads.args.mask);
    const bool adds_later = heads.steps.uses_driver();
    heads.steps.Product(scores, Rows(heads.query), Keys(heads.key).Transposed(3, 4),
                        heads.args.scale, adds_later ? View() : mask);
    return {In("score", scores), InOr("mask", adds_later ? mask : View(), 0),
            Position("ahead", shape, {0, 0, 0, -1, 1}), Long("low", low), Long("high", high)};
  }

  // Runs `statements` for each score, with the `factor` that dropout gives its `weight`. A weight
  // of 0 needs no random number.
  void MapWithDropout(const std::string& weight, std::string_view statements,
                      Operands operands) const {
    const TenonDropout* dropout = heads.args.dropout;
    std::string factor = "1";
    std::string_view file;
    if (dropout != nullptr && dropout->kept != nullptr) {
      factor = "kept * boost";
      operands.push_back(In("kept", Pairs(dropout->kept)));
    } else if (dropout != nullptr) {
      factor = "weight != 0 && random_word(seed, offset + start + at, 0) < threshold ? boost : 0";
      file = "random.cl";
      const Dims strides =
          drivers::DenseStrides(heads.ScoresShape(heads.query.shape[3], heads.key.shape[3]));
      operands.insert(
          operands.end(),
          {Index("seed", dropout->seed), Index("offset", dropout->offset),
           Position("at", shape, strides), Long("start", queries.begin * strides[3] + keys.begin),
           Long("threshold", std::ceil(dropout->keep * 0x1p32))});
    }
    if (dropout != nullptr) operands.push_back(Number("boost", 1 / dropout->keep));
    const std::string code = "const T weight = " + weight + ", factor = " + factor + "; ";
    heads.steps.Add([&](Call& call) {
      Map(call, heads.compute, shape, {code + std::string(statements), file}, operands,
          file.empty() ? 1 : 4);
    });
  }

  const Heads& heads;
  Dims shape, kept;
};

void Forward(const Steps& steps, const TenonAttention& args) {
  const Heads heads(steps, args);
  const View out = heads.OfQueries(args.out), scratch = heads.NewScores();
  for (const Extent& extent : heads.blocks) {
    const Block block(heads, extent);
    if (block.keys.size() == 0) {
      for (const View& each : {out, heads.logsumexp}) heads.Zero(block.Rows(each));
      continue;
    }
    const View scores = block.Within(scratch);
    Operands operands = block.Score(scores);
    const View top = steps.call().Scratch(block.kept, heads.compute);
    const View sum = steps.call().Scratch(block.kept, heads.compute);
    steps.Add([&](Call& call) {
      // A row with nothing to attend to gets the sum 1, and so the weights and the logsumexp 0.
      operands.push_back(Ref("out", top));
      Reduce(call, heads.compute, block.shape, block.kept,
             {Reducer::kMax, "ahead < low || ahead > high ? LOWEST : score + mask",
              "put(out, 0, total == LOWEST ? 0 : total);"},
             operands);
      // The weights take the scores' place as they are added up.
      operands.front() = Ref("weights", scores);
      operands.back() = Ref("out", sum);
      operands.insert(operands.end(),
                      {In("top", top), Ref("logsumexp", block.Rows(heads.logsumexp))});
      Reduce(call, heads.compute, block.shape, block.kept,
             {Reducer::kSum,
              "put(weights, 0, ahead < low || ahead > high ? 0 : "
              "exponential(get(weights, 0) + mask - top)), get(weights, 0)",
              "const T sum = total == 0 ? 1 : total; put(out, 0, sum); "
              "put(logsumexp, 0, top + log(sum));"},
             operands);
    });
    if (args.dropout != nullptr) {
      block.MapWithDropout("get(weights, 0)", "put(weights, 0, weight * factor);",
                           {Ref("weights", scores)});
    }
    const View weighted = steps.call().Scratch(block.Rows(out).shape, heads.compute);
    steps.Product(weighted, scores, block.Keys(heads.value));
    steps.Add([&](Call& call) {
      Compute(call, heads.compute, block.Rows(out), "x / y", {In("x", weighted), In("y", sum)});
    });
    for (const View& done : {top, sum, weighted}) steps.call().Release(done);
  }
}

void Backward(const Steps& steps, const TenonAttention& args) {
  const Heads heads(steps, args);
  const View grad = steps.Factor(heads.OfQueries(args.grad_out));
  const View grad_query = heads.OfQueries(args.grad_query);
  View along;
  steps.Add([&](Call& call) {
    along = Reduced(call, heads.compute, grad.shape, With(grad.shape, 4, 1),
                    {Reducer::kSum, "x * y"}, {In("x", grad), In("y", heads.OfQueries(args.out))});
  });
  // The blocks add to these, for each head, in full precision. A lone term needs no sum.
  const bool direct = grad.shape[2] == 1 && heads.blocks.size() == 1 &&
                      heads.blocks[0].keys.size() == heads.key.shape[3];
  const auto zeros = [&](const View& result) {
    if (direct) return result;
    const View sums = steps.call().Scratch(With(result.shape, 2, grad.shape[2]), heads.compute);
    heads.Zero(sums);
    return sums;
  };
  const View grad_key = Unsqueezed(args.grad_key, 2), grad_value = Unsqueezed(args.grad_value, 2);
  const View of_keys = zeros(grad_key), of_values = zeros(grad_value);
  const View weights_scratch = heads.NewScores(), slopes_scratch = heads.NewScores();
  for (const Extent& extent : heads.blocks) {
    const Block block(heads, extent);
    if (block.keys.size() == 0) {
      heads.Zero(block.Rows(grad_query));
      continue;
    }
    const View weights = block.Within(weights_scratch), slopes = block.Within(slopes_scratch);
    Operands operands = block.Score(weights);
    steps.Product(slopes, block.Rows(grad), block.Keys(heads.value).Transposed(3, 4));
    operands.front() = Ref("weights", weights);
    operands.insert(operands.end(),
                    {Ref("slopes", slopes), In("logsumexp", block.Rows(heads.logsumexp)),
                     In("along", block.Rows(along))});
    block.MapWithDropout(
        "ahead < low || ahead > high ? 0 : exponential(get(weights, 0) + mask - logsumexp)",
        "put(weights, 0, weight * factor); "
        "put(slopes, 0, weight * (factor * get(slopes, 0) - along));",
        operands);
    steps.Product(block.Rows(grad_query), slopes, block.Keys(heads.key), args.scale);
    steps.Product(block.Keys(of_keys), slopes.Transposed(3, 4), block.Rows(heads.query), args.scale,
                  direct ? View() : block.Keys(of_keys));
    steps.Product(block.Keys(of_values), weights.Transposed(3, 4), block.Rows(grad), 1,
                  direct ? View() : block.Keys(of_values));
  }
  if (direct) return;
  steps.Add([&](Call& call) {
    for (const auto& [sums, out] :
         {std::pair(of_keys, grad_key), std::pair(of_values, grad_value)}) {
      if (sums.shape == out.shape) {
        Compute(call, heads.compute, out, "x", {In("x", sums)});
      } else {
        Reduce(call, heads.compute, sums.shape, out.shape, {Reducer::kSum, "x"},
               {In("x", sums), Ref("out", out)});
      }
    }
  });
}

}  // namespace

void Attention(Call& call, const TenonAttention& args) { Forward(Steps(call), args); }

void AttentionBackward(Call& call, const TenonAttention& args) { Backward(Steps(call), args); }

TenonStatus AttendWith(DriverMatmul matmul, const TenonLaunch& launch, const TenonAttention& args) {
  const int64_t* shape = args.query->shape;
  const int64_t sequences = args.sequences != nullptr ? args.sequences->count : 1;
  const int64_t queries = shape[2] / sequences, keys = args.key->shape[2] / sequences;
  const bool large = queries >= kLeastRowsForDriver &&
                     double(shape[0] * shape[1]) * double(queries * keys) >= kLeastScoresForDriver;
  TenonLaunch products = launch;
  // TF32 holds 16-bit factors exactly, and rounds the weights no more than a fused kernel does.
  if (drivers::IsHalf(args.query->dtype)) products.flags |= TENON_LAUNCH_TF32_MATMUL;
  return Call::Run(launch, [&](Call& call) {
    // On a CPU the portable tiles are fast, and a library that was tuned for GPUs is far slower.
    const Steps steps(call, products, large && !call.serial() ? matmul : nullptr);
    args.grad_out != nullptr ? Backward(steps, args) : Forward(steps, args);
  });
}

}  // namespace tenon::portable
