#include "ops/attention/composed.h"

#include <ATen/ops/arange.h>

#include <limits>

namespace tenon::attention {
namespace {

using at::Tensor;

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// [B,H,L,n] as [B,G,H / G * L,n], so that the heads of a group meet their keys in one product.
Tensor ByGroup(const Tensor& x, const Pass& block) {
  return x.reshape({x.size(0), block.key.size(1), -1, x.size(3)});
}

// [B,H,L,n] @ [B,G,n,m]
Tensor Product(const Tensor& of_queries, const Tensor& of_keys, const Pass& block) {
  return ByGroup(of_queries, block)
      .matmul(of_keys)
      .reshape({of_queries.size(0), of_queries.size(1), of_queries.size(2), -1});
}

// [B,H,L,S]^T @ [B,H,L,n], summed over each group.
Tensor ForKeys(const Tensor& weights, const Tensor& of_queries, const Pass& block) {
  return ByGroup(weights, block).mT().matmul(ByGroup(of_queries, block));
}

Tensor MaskedScores(const Pass& block) {
  Tensor scores = Product(block.query.mul(block.scale), block.key.mT(), block);
  if (block.mask.defined()) scores.add_(block.mask);
  if (!block.causal && !block.window) return scores;
  const drivers::Sequence band = block.Sequences().front();
  const at::TensorOptions integers = scores.options().dtype(at::kLong);
  const Tensor keys = at::arange(band.keys.size(), integers);
  const Tensor queries = at::arange(band.queries.size(), integers).unsqueeze(1);
  return scores.masked_fill_(
      keys.lt(queries.add(band.low)).bitwise_or_(keys.gt(queries.add(band.high))), kHidden);
}

void Drop(const Tensor& weights, const Pass& block) {
  if (block.dropout) weights.mul_(block.dropout->kept).mul_(1 / block.dropout->keep);
}

void Forward(const Pass& block) {
  const Tensor weights = MaskedScores(block), top = weights.amax(3, true);
  // A query that sees nothing gets the sum 1, and so the weights and the logsumexp 0.
  const Tensor blind = top.eq(kHidden);
  weights.sub_(top.masked_fill_(blind, 0)).exp_();
  const Tensor sum = weights.sum(3, true).masked_fill_(blind, 1);
  block.logsumexp.copy_(top.add_(sum.log()).squeeze(3));
  Drop(weights, block);
  block.out.copy_(Product(weights, block.value, block).div_(sum));
}

void Backward(const Pass& block) {
  const Tensor weights = MaskedScores(block).sub_(block.logsumexp.unsqueeze(3)).exp_();
  const Tensor slopes = Product(block.grad_out, block.value.mT(), block);
  Drop(slopes, block);
  slopes.sub_(block.grad_out.mul(block.out).sum(3, true)).mul_(weights);
  Drop(weights, block);
  block.grad_query.copy_(Product(slopes, block.key, block).mul_(block.scale));
  block.grad_key.copy_(ForKeys(slopes, block.query, block).mul_(block.scale));
  block.grad_value.copy_(ForKeys(weights, block.grad_out, block));
}

}  // namespace

void Compose(const Pass& block) { block.backward() ? Backward(block) : Forward(block); }

}  // namespace tenon::attention
