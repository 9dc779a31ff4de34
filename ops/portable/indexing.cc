// The index and scatter family beyond the table's adapters.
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
  Tensor out = NewAs(self, meta::gather(self, dim, index, sparse_grad));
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
      values.dtype() != out.dtype() || (values.numel() > 0 && !IsIndex(index)) ||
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
  return values.dtype() == out.dtype() && values.dim() == AsLine(self).dim() &&
         values.size(dim) == index.numel() &&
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
  // A value that needs converting may overflow, which only the host can refuse.
  if (value.is_cpu() || value.dtype() != self.dtype())
    return self.index_fill_(dim, index, value.item()).defined();
  at::DimVector shape(AsLine(self).sizes());
  shape[at::maybe_wrap_dim(dim, self.dim())] = index.numel();
  const Tensor own = Apart(self, value) ? value : value.clone();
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
                              });

}  // namespace
}  // namespace tenon::portable
