// The index and scatter family beyond the table's adapters, and embeddings.
#include "ops/kernels/indexing.h"

#include <ATen/OpMathType.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/gather_meta_dispatch.h>
#include <ATen/ops/index_add_meta_dispatch.h>
#include <ATen/ops/index_copy_meta_dispatch.h>
#include <ATen/ops/index_reduce_meta_dispatch.h>
#include <ATen/ops/scatter_add_meta_dispatch.h>
#include <ATen/ops/scatter_meta_dispatch.h>
#include <ATen/ops/scatter_reduce_meta_dispatch.h>

#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

namespace meta = at::meta;

Tensor AsLine(const Tensor& tensor) { return tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor; }

// Whether the table's adapters leave the call, because a tensor has no dimension or no element.
bool Degenerate(std::initializer_list<Tensor> tensors) {
  return std::ranges::any_of(tensors,
                             [](const Tensor& x) { return x.dim() == 0 || x.numel() == 0; });
}

Maybe ShortGather(const Tensor& self, int64_t dim, const Tensor& index, bool sparse_grad) {
  if (!Degenerate({self, index}) || !Is(self, kAnyDtype) || index.is_cpu()) return {};
  const Tensor out = NewAs(self, meta::gather(self, dim, index, sparse_grad));
  if (out.numel() == 0) return out;
  return tenon::Gather(AsLine(self), at::maybe_wrap_dim(dim, self.dim()), AsLine(index),
                       AsLine(out))
             ? Maybe(out)
             : std::nullopt;
}

Maybe ShortIndexSelect(const Tensor& self, int64_t dim, const Tensor& index) {
  if (!Is(self, kAnyDtype) || !IsIndex(index) || index.dim() > 1 || index.is_cpu()) return {};
  if (self.dim() == 0 && index.numel() == 1)
    return self.gather(dim, index.reshape({}).to(at::kLong));
  if (self.dim() == 0 || index.numel() > 0) return {};
  at::DimVector shape(self.sizes());
  shape[at::maybe_wrap_dim(dim, self.dim())] = 0;
  return self.new_empty(shape);
}

Maybe Take(const Tensor& self, const Tensor& index) {
  if (!Is(self, kAnyDtype) || index.dtype() != at::kLong || index.is_cpu()) return {};
  const Tensor out = self.new_empty(index.sizes());
  const bool done = index.numel() == 0 || tenon::Gather(self.reshape(-1), 0, index.reshape(-1),
                                                        out.view(-1), Negatives::kWrap);
  return done ? Maybe(out) : std::nullopt;
}

// ---- Scatters

// `how` has all but the views and the dimension. `values` has the shape of the positions.
bool ScatterOver(const Tensor& out, const Tensor& self, int64_t dim, const Tensor& index,
                 const Tensor& values, Scattering how) {
  if (!Is(out, how.reducer && how.reducer != Reducer::kSum ? kReals : kAnyDtype) ||
      (values.dtype() != out.dtype() && !how.reducer) || (values.numel() > 0 && !IsIndex(index)) ||
      (how.averages && !Is(out, kOrdered)) || !Writable(out, {index, values}) ||
      !(Apart(out, self) || SameView(out, self))) {
    return false;
  }
  return Run({out}, [&](Call& call) {
    if (!SameView(out, self)) Copy(call, ViewOf(out), ViewOf(self));
    if (values.numel() == 0) return;
    const auto parts = [&](const Tensor& tensor) {
      return how.reducer ? Parts(LineOf(tensor)) : Bits(LineOf(tensor));
    };
    how.table = parts(out), how.values = parts(values), how.index = Parts(LineOf(index));
    how.dim = at::maybe_wrap_dim(dim, out.dim());
    Scatter(call, how);
  });
}

Scattering Reducing(const std::string& name, bool includes_self = true) {
  const Reducer reducer = name == "amax" || name == "max"        ? Reducer::kMax
                          : name == "amin" || name == "min"      ? Reducer::kMin
                          : name == "prod" || name == "multiply" ? Reducer::kProduct
                                                                 : Reducer::kSum;
  return {.reducer = reducer, .includes_table = includes_self, .averages = name == "mean"};
}

// As in ATen, `source` may be larger than `index`.
bool ScatterElements(const Tensor& out, const Tensor& self, int64_t dim, const Tensor& index,
                     const Tensor& source, const Scattering& how) {
  const Tensor places = AsLine(index);
  const Tensor values = index.numel() == 0
                            ? source.new_empty({0})
                            : source.as_strided(places.sizes(), AsLine(source).strides());
  return ScatterOver(out, self, dim, places, values, how);
}

// One index for each slice of `source` along `dim`.
bool ScatterSlices(const Tensor& out, const Tensor& self, int64_t dim, const Tensor& index,
                   const Tensor& source, const Scattering& how) {
  const Tensor values = AsLine(source);
  dim = at::maybe_wrap_dim(dim, self.dim());
  return (values.dtype() == out.dtype() || values.dtype() == at::toOpMathType(out.scalar_type())) &&
         values.dim() == AsLine(self).dim() && values.size(dim) == index.numel() &&
         ScatterOver(out, self, dim, Spread(index, dim, values), values, how);
}

Tensor Repeated(const Tensor& like, const Scalar& value, at::IntArrayRef shape) {
  return like.new_full({}, value).expand(shape);
}

bool ShortScatter(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                  Tensor out) {
  return Degenerate({self, index}) &&
         ScatterElements(meta::scatter_outf(self, dim, index, source, out), self, dim, index,
                         source, {});
}

bool ShortScatterNumber(const Tensor& self, int64_t dim, const Tensor& index, const Scalar& value,
                        Tensor out) {
  return Degenerate({self, index}) && Fits(value, self.scalar_type()) &&
         ScatterElements(meta::scatter_outf(self, dim, index, value, out), self, dim, index,
                         Repeated(self, value, index.sizes()), {});
}

bool ShortScatterAdd(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                     Tensor out) {
  return Degenerate({self, index}) &&
         ScatterElements(meta::scatter_add_outf(self, dim, index, source, out), self, dim, index,
                         source, Reducing("sum"));
}

bool ScatterWith(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                 const std::string& reduce, Tensor out) {
  meta::scatter_outf(self, dim, index, source, reduce, out);
  return ScatterElements(out, self, dim, index, source, Reducing(reduce));
}

bool ScatterNumberWith(const Tensor& self, int64_t dim, const Tensor& index, const Scalar& value,
                       const std::string& reduce, Tensor out) {
  meta::scatter_outf(self, dim, index, value, reduce, out);
  return Fits(value, self.scalar_type()) &&
         ScatterElements(out, self, dim, index, Repeated(self, value, index.sizes()),
                         Reducing(reduce));
}

bool ScatterReduce(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                   const std::string& reduce, bool includes_self, Tensor out) {
  meta::scatter_reduce_outf(self, dim, index, source, reduce, includes_self, out);
  return ScatterElements(out, self, dim, index, source, Reducing(reduce, includes_self));
}

bool IndexReduce(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                 const std::string& reduce, bool includes_self, Tensor out) {
  meta::index_reduce_outf(self, dim, index, source, reduce, includes_self, out);
  return ScatterSlices(out, self, dim, index, source, Reducing(reduce, includes_self));
}

bool IndexCopy(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
               Tensor out) {
  return ScatterSlices(meta::index_copy_outf(self, dim, index, source, out), self, dim, index,
                       source, {});
}

bool OtherIndexAdd(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                   const Scalar& alpha, Tensor out) {
  if (alpha.equal(1) && !Degenerate({self, source})) return false;
  meta::index_add_outf(self, dim, index, source, alpha, out);
  if (alpha.equal(1)) return ScatterSlices(out, self, dim, index, source, Reducing("sum"));
  if (!Is(self, kOrdered) || !Fits(alpha, self.scalar_type()) ||
      (alpha.isFloatingPoint() && !self.is_floating_point()))
    return false;
  const ScalarType wide = at::toOpMathType(self.scalar_type());
  return out.copy_(self.to(wide).index_add(dim, index, source.to(wide).mul(alpha))).defined();
}

bool IndexFillWith(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& value) {
  if (!Is(self, kAnyDtype) || index.dtype() != at::kLong || index.dim() > 1 || value.dim() != 0 ||
      (value.is_complex() && !self.is_complex())) {
    return false;
  }
  at::DimVector shape(AsLine(self).sizes());
  shape[at::maybe_wrap_dim(dim, self.dim())] = index.numel();
  if (value.is_cpu() && !Fits(value.item(), self.scalar_type())) return false;
  const Tensor own = value.is_cpu() ? self.new_full({}, value.item())
                                    : value.to(self.dtype(), false, /*copy=*/true);
  return ScatterSlices(self, self, dim, index, own.expand(shape), {.wrap = true});
}

bool IndexFill(const Tensor& self, int64_t dim, const Tensor& index, const Scalar& value) {
  return Fits(value, self.scalar_type()) &&
         IndexFillWith(self, dim, index, self.new_full({}, value));
}

bool Put(const Tensor& self, const Tensor& index, const Tensor& source, bool accumulate) {
  if (!Is(self, kAnyDtype) || source.dtype() != self.dtype() || index.dtype() != at::kLong ||
      index.numel() != source.numel() || self.numel() == 0 || !Writable(self, {index, source})) {
    return false;
  }
  const Tensor flat = self.reshape(-1);
  Scattering how = accumulate ? Reducing("sum") : Scattering();
  how.wrap = true;
  if (!ScatterOver(flat, flat, 0, index.reshape(-1), source.reshape(-1), how)) return false;
  return flat.is_alias_of(self) || self.copy_(flat.view(self.sizes())).defined();
}

// ---- Embeddings

// The rows may be wider than the result.
Maybe SumByToken(const Tensor& rows, const Tensor& indices, int64_t count, int64_t padding,
                 bool by_frequency, ScalarType dtype) {
  const Tensor out = NewTensor(rows, {count, rows.size(1)}, dtype).zero_();
  if (!ScatterSlices(out, out, 0, indices.reshape(-1), rows,
                     Reducing(by_frequency ? "mean" : "sum", false)))
    return {};
  if (0 <= padding && padding < count) out[padding].zero_();
  return out;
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
  if (!Is(weight, kFloats) || weight.dim() != 2 || !IsIndex(indices) || indices.dim() != 1 ||
      !IsIndex(offsets) || offsets.dim() != 1 || bags < 1 || mode < kSumOfBag || mode > kMaxOfBag ||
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
         Long("stride", weight.stride(0)), Long("rows", weight.size(0)),
         Long("offsets", starts.numel()), Long("token_count", tokens.numel()),
         Long("padding", padding), Long("scaled", scales.defined()), Define("MODE", mode),
         BadIndex(call)},
        CeilDiv(tokens.numel(), bags));
  });
}

Maybe BagsBackward(const Tensor& grad, const Tensor& indices, const Tensor& owners,
                   const Tensor& sizes, const Tensor& winners, int64_t count, bool by_frequency,
                   int64_t mode, const Tensor& factors, int64_t padding) {
  if (!Is(grad, kFloats) || grad.dim() != 2 || count < 1 || sizes.dim() != 1 ||
      sizes.size(0) < grad.size(0) || (mode != kMaxOfBag && owners.sizes() != indices.sizes())) {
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

const PortableTable kIndexing("Indexing",
                              {
                                  {"gather", Typed(ShortGather)},
                                  {"index_select", Typed(ShortIndexSelect)},
                                  {"take", Typed(Take)},
                                  {"put_", Typed(Put)},
                                  {"scatter.src_out", Typed(ShortScatter)},
                                  {"scatter.value_out", Typed(ShortScatterNumber)},
                                  {"scatter.reduce_out", Typed(ScatterWith)},
                                  {"scatter.value_reduce_out", Typed(ScatterNumberWith)},
                                  {"scatter_add.out", Typed(ShortScatterAdd)},
                                  {"scatter_reduce.two_out", Typed(ScatterReduce)},
                                  {"index_add.out", Typed(OtherIndexAdd)},
                                  {"index_copy.out", Typed(IndexCopy)},
                                  {"index_reduce.out", Typed(IndexReduce)},
                                  {"index_fill_.int_Scalar", Typed(IndexFill)},
                                  {"index_fill_.int_Tensor", Typed(IndexFillWith)},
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
