// Embeddings and bags of them, beyond the table's adapters.
#include <ATen/OpMathType.h>

#include "ops/kernels/indexing.h"
#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

// The rows may be wider than the result.
Maybe SumByToken(const Tensor& rows, const Tensor& indices, int64_t count, int64_t padding,
                 bool by_frequency, ScalarType dtype) {
  const Tensor out = NewTensor(rows, {count, rows.size(1)}, dtype).zero_();
  const Tensor tokens = Spread(indices, 0, rows);
  return Made(out, [&](Call& call) {
    Scatter(call, {.table = ViewOf(out),
                   .index = ViewOf(tokens),
                   .values = ViewOf(rows),
                   .dim = 0,
                   .reducer = Reducer::kSum,
                   .includes_table = false,
                   .averages = by_frequency});
    if (0 <= padding && padding < count) Zero(call, ViewOf(out).Selected(0, padding));
  });
}

Maybe OtherEmbeddingBackward(const Tensor& grad, const Tensor& indices, int64_t count,
                             int64_t padding, bool by_frequency) {
  if (!Is(grad, kFloats) || grad.dim() == 0 || count < 1 || !IsIndex(indices) ||
      grad.numel() != indices.numel() * grad.size(-1))
    return {};
  if (grad.numel() == 0) return grad.new_zeros({count, grad.size(-1)});
  if (!by_frequency) return {};
  return SumByToken(grad.reshape({-1, grad.size(-1)}), indices, count, padding, true,
                    grad.scalar_type());
}

bool RenormRows(const Tensor& self, const Tensor& indices, double limit, double p) {
  if (!Is(self, kFloats) || self.dim() != 2 || self.numel() == 0 || !IsIndex(indices) || !(p > 0) ||
      !(limit >= 0))
    return false;
  const IndexList rows({indices.reshape(-1)});
  return self.index_put_(rows, self.index(rows).renorm(p, 0, limit)).defined();
}

enum BagMode : int64_t { kSumOfBag, kMeanOfBag, kMaxOfBag };

std::optional<std::tuple<Tensor, Tensor, Tensor, Tensor>> Bags(
    const Tensor& weight, const Tensor& indices, const Tensor& offsets, bool /*by_frequency*/,
    int64_t mode, bool /*sparse*/, const Tensor& factors, bool has_last_offset, int64_t padding) {
  const int64_t bags = offsets.numel() - has_last_offset;
  if (!Is(weight, kFloats) || weight.dim() != 2 || weight.size(1) == 0 || !IsIndex(indices) ||
      indices.dim() != 1 || !IsIndex(offsets) || offsets.dim() != 1 || bags < 1 ||
      mode < kSumOfBag || mode > kMaxOfBag ||
      (factors.defined() &&
       (mode != kSumOfBag || !IsAbsentOr(factors, indices.sizes(), weight.scalar_type())))) {
    return {};
  }
  const ScalarType whole = at::promoteTypes(indices.scalar_type(), offsets.scalar_type());
  const Tensor out = weight.new_empty({bags, weight.size(1)}),
               sizes = NewTensor(weight, {bags}, whole);
  const Tensor owners = NewTensor(weight, indices.sizes(), whole);
  const Tensor winners = NewTensor(weight, mode == kMaxOfBag ? out.sizes() : sizes.sizes(), whole);
  const Tensor tokens = indices.contiguous(), starts = offsets.contiguous(),
               scales = factors.defined() ? factors.contiguous() : factors;
  return Made(std::tuple(out, owners, sizes, winners), [&](Call& call) {
    const auto first = [](const Tensor& line) { return ViewOf(line).As({}, {}); };
    const Dims shape = DimsOf(out.sizes()), line = {tokens.numel()};
    const Dims each = {starts.numel()};
    Map(call, TENON_INT64, each,
        {"if (start > count || (i == 0 ? start != 0 : start < get(own, -1))) report(fault, count, "
         "0);"},
        {In("start", starts), Ref("own", starts), Position("i", each), Long("count", line[0]),
         Fault(call, TENON_INVALID,
               "offsets must start at 0, and rise to at most the input's length of {}")});
    Map(call, TENON_INT64, line,
        Formula("greatest(rank_in(starts, 1, bags, i, 1) - 1, 0)", "search.cl"),
        {Ref("out", owners), Ref("starts", first(starts)), Position("i", line), Long("bags", bags)},
        16);
    Zero(call, ViewOf(winners));
    Map(call, Wide(weight), shape, Body("embedding_bag.cl", "EMBEDDING_BAG"),
        {Ref("out", out), Ref("sizes", Unsqueezed(ViewOf(sizes), 1)),
         Ref("winners", mode == kMaxOfBag ? winners : out),
         Ref("column", ViewOf(weight).Selected(0, 0)), Ref("tokens", first(tokens)),
         Ref("starts", first(starts)), Ref("scales", first(scales.defined() ? scales : weight)),
         Coordinate("bag", shape, 0), Coordinate("place", shape, 1),
         Long("stride", weight.stride(0)), Long("rows", weight.size(0)), Long("bags", bags),
         Long("token_count", tokens.numel()), Long("padding", padding),
         Long("scaled", scales.defined()), Define("MODE", mode), BadIndex(call)},
        CeilDiv(tokens.numel(), bags));
  });
}

Maybe BagsBackward(const Tensor& grad, const Tensor& indices, const Tensor& owners,
                   const Tensor& sizes, const Tensor& winners, int64_t count, bool by_frequency,
                   int64_t mode, const Tensor& factors, int64_t padding) {
  if (!Is(grad, kFloats) || grad.dim() != 2 || count < 1 || !IsIndex(indices) ||
      indices.dim() != 1 || sizes.dim() != 1 || sizes.size(0) < grad.size(0) ||
      (mode != kMaxOfBag && owners.sizes() != indices.sizes())) {
    return {};
  }
  const Tensor wide = grad.to(at::toOpMathType(grad.scalar_type())),
               filled = sizes.slice(0, 0, grad.size(0)).unsqueeze(1);
  if (mode == kMaxOfBag) {
    return grad.new_zeros({count, grad.size(1)})
        .scatter_add_(0, winners.to(at::kLong), grad.masked_fill(filled.eq(0), 0));
  }
  Tensor rows = (mode == kMeanOfBag ? wide.div(filled.clamp_min(1)) : wide).index_select(0, owners);
  if (factors.defined()) rows.mul_(factors.unsqueeze(1));
  return SumByToken(rows, indices, count, padding, by_frequency, grad.scalar_type());
}

Maybe AnyBagsBackward(const Tensor& grad, const Tensor& indices, const Tensor& /*offsets*/,
                      const Tensor& owners, const Tensor& sizes, const Tensor& winners,
                      int64_t count, bool by_frequency, int64_t mode, bool sparse,
                      const Tensor& factors, int64_t padding) {
  return sparse ? std::nullopt
                : BagsBackward(grad, indices, owners, sizes, winners, count, by_frequency, mode,
                               factors, padding);
}

Maybe BagFactorsBackward(const Tensor& grad, const Tensor& weight, const Tensor& indices,
                         const Tensor& /*offsets*/, const Tensor& owners, int64_t mode,
                         int64_t padding) {
  if (!Is(grad, kFloats) || mode != kSumOfBag || grad.dim() != 2 ||
      owners.sizes() != indices.sizes())
    return {};
  const ScalarType wide = at::toOpMathType(grad.scalar_type());
  const Tensor dots =
      grad.index_select(0, owners).to(wide).mul(weight.index_select(0, indices)).sum(1);
  return dots.masked_fill_(indices.eq(padding), 0).to(grad.dtype());
}

const PortableTable kEmbeddings("Embeddings",
                                {
                                    {"embedding_dense_backward", Typed(OtherEmbeddingBackward)},
                                    {"embedding_renorm_", Typed(RenormRows)},
                                    {"_embedding_bag", Typed(Bags)},
                                    {"_embedding_bag_forward_only", Typed(Bags)},
                                    {"_embedding_bag_backward", Typed(AnyBagsBackward)},
                                    {"_embedding_bag_dense_backward", Typed(BagsBackward)},
                                    {"_embedding_bag_per_sample_weights_backward",
                                     Typed(BagFactorsBackward)},
                                });

}  // namespace
}  // namespace tenon::portable
