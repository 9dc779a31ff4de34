// Operators that pick or place elements. An index out of range may be reported late, as on CUDA.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/core/IListRef.h>
#include <ATen/ops/cat_meta_dispatch.h>
#include <ATen/ops/gather_meta_dispatch.h>
#include <ATen/ops/index_add_meta_dispatch.h>
#include <ATen/ops/index_meta_dispatch.h>
#include <ATen/ops/scatter_add_meta_dispatch.h>
#include <ATen/ops/scatter_meta_dispatch.h>
#include <ATen/ops/tril_meta_dispatch.h>
#include <ATen/ops/triu_meta_dispatch.h>

#include <algorithm>
#include <numeric>

#include "ops/kernels/common.h"

namespace tenon {
namespace {

namespace meta = at::meta;
using IndexList = c10::List<std::optional<Tensor>>;

enum class Negatives { kRefused, kWrap };
enum class Mode { kAssign, kAccumulate };

bool IsIndex(const Tensor& index) {
  return index.dtype() == at::kLong || index.dtype() == at::kInt;
}

// A list of indices along `dim`, repeated over the other dimensions of `values`.
Tensor Spread(const Tensor& index, int64_t dim, const Tensor& values) {
  at::DimVector shape(values.dim(), 1);
  shape[dim] = index.numel();
  return index.reshape(shape).expand(values.sizes());
}

bool Gather(const Tensor& table, int64_t dim, const Tensor& index, const Tensor& values,
            Negatives negatives = Negatives::kRefused) {
  if (table.numel() == 0 || values.numel() == 0 || !IsIndex(index) ||
      !Writable(values, {table, index})) {
    return false;
  }
  KernelCall call(values.device());
  const TenonTensor* written = call.Out(values);
  return call.Run(&TenonKernels::gather, {.table = call.In(table),
                                          .index = call.In(index),
                                          .values = written,
                                          .dim = int32_t(dim),
                                          .wrap = negatives == Negatives::kWrap});
}

bool Scatter(const Tensor& table, int64_t dim, const Tensor& index, const Tensor& values, Mode mode,
             Negatives negatives = Negatives::kRefused) {
  if (table.numel() == 0 || !IsIndex(index) || table.dtype() != values.dtype() ||
      !Writable(table, {index, values})) {
    return false;
  }
  // A driver's order of duplicate indices may repeat, yet differ from the one that torch promises.
  if (at::globalContext().deterministicAlgorithms()) return false;
  KernelCall call(table.device());
  return call.Run(&TenonKernels::scatter, {.table = call.Out(table),
                                           .index = call.In(index),
                                           .values = call.In(values),
                                           .dim = int32_t(dim),
                                           .wrap = negatives == Negatives::kWrap,
                                           .accumulate = mode == Mode::kAccumulate});
}

// self[indices], as one list of indices along one dimension of `table`.
struct Selection {
  // Nothing for masks, whose result has a size that only the device knows.
  static std::optional<Selection> Of(const Tensor& self, const IndexList& list) {
    Integers dims;
    std::vector<Tensor> indices;
    at::DimVector common;
    if (std::ssize(list) > self.dim() || self.numel() == 0) return {};
    for (size_t d = 0; d < list.size(); ++d) {
      const Tensor index = list.get(d).value_or(Tensor());
      if (!index.defined()) continue;
      if (!IsIndex(index) || index.numel() == 0 || !Apart(self, index) ||
          !at::are_expandable(common, index.sizes())) {
        return {};
      }
      common = at::infer_size_dimvector(common, index.sizes());
      dims.push_back(d);
      indices.push_back(index.to(self.device()));
    }
    if (dims.empty()) return {};
    // Indexed dimensions stay in place if they are adjacent, and otherwise come first.
    const int64_t count = std::ssize(dims), first = dims.back() - dims[0] < count ? dims[0] : 0;
    Integers places(count);
    std::iota(places.begin(), places.end(), first);
    Selection selection{.table = self.movedim(dims, places).flatten(first, first + count - 1),
                        .dim = first};
    selection.index = count == 1 ? indices[0] : Combined(self, dims, indices);
    if (!selection.index.defined()) return {};
    selection.flat_shape = selection.shape = selection.table.sizes().vec();
    selection.flat_shape[first] = selection.index.numel();
    selection.shape.insert(selection.shape.erase(selection.shape.begin() + first), common.begin(),
                           common.end());
    return selection;
  }

  // Looking each index up in a ramp wraps it, scales it, and checks it against its own dimension.
  static Tensor Combined(const Tensor& self, const Integers& dims,
                         const std::vector<Tensor>& indices) {
    Tensor sum;
    for (int64_t i = std::ssize(dims) - 1, step = 1; i >= 0; step *= self.size(dims[i--])) {
      const Tensor ramp = Ramp(self, self.size(dims[i]), 0, step);
      const Tensor term = NewTensor(self, indices[i].sizes(), at::kLong);
      if (!ramp.defined() ||
          !Gather(ramp, 0, indices[i].reshape(-1), term.view(-1), Negatives::kWrap))
        return {};
      sum = sum.defined() ? sum.add(term) : term;
    }
    return sum;
  }

  Tensor table, index;
  int64_t dim;
  Integers shape, flat_shape;  // Of the selected values: as ATen has them, and as the kernel does.
};

bool GatherInto(const Tensor& self, int64_t dim, const Tensor& index, bool sparse_grad,
                Tensor out) {
  meta::gather_outf(self, dim, index, sparse_grad, out);
  return self.dim() > 0 && self.dim() == index.dim() &&
         Gather(self, at::maybe_wrap_dim(dim, self.dim()), index, out);
}

std::optional<Tensor> IndexSelect(const Tensor& self, int64_t dim, const Tensor& index) {
  if (self.dim() == 0 || index.dim() > 1) return {};
  dim = at::maybe_wrap_dim(dim, self.dim());
  at::DimVector shape(self.sizes());
  shape[dim] = index.numel();
  const Tensor out = self.new_empty(shape);
  return Gather(self, dim, Spread(index, dim, out), out) ? std::optional(out) : std::nullopt;
}

bool Index(const Tensor& self, const IndexList& indices, Tensor out) {
  const auto selection = Apart(out, self) ? Selection::Of(self, indices) : std::nullopt;
  if (!selection) return false;
  meta::index_outf(self, indices, out);
  const bool direct = out.is_contiguous();
  const Tensor flat =
      direct ? out.view(selection->flat_shape) : out.new_empty(selection->flat_shape);
  const Tensor index = Spread(selection->index, selection->dim, flat);
  if (!Gather(selection->table, selection->dim, index, flat, Negatives::kWrap)) return false;
  if (!direct) out.copy_(flat.view(selection->shape));
  return true;
}

const AdapterTable kGather(TENON_KERNEL(gather), {
                                                     {"gather.out", Typed(GatherInto)},
                                                     {"index_select", Typed(IndexSelect)},
                                                     {"index.Tensor_out", Typed(Index)},
                                                 });

// Scatters into a copy of `self`. As in ATen, `source` may be larger than `index`.
bool ScatterOver(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                 const Tensor& out, Mode mode) {
  if (self.dim() == 0 || index.dim() != self.dim() || source.dim() != self.dim() ||
      index.numel() == 0 || !Writable(out, {index, source}) ||
      !(Apart(out, self) || SameView(out, self))) {
    return false;
  }
  out.copy_(self);
  const Tensor values = source.as_strided(index.sizes(), source.strides());
  return Scatter(out, at::maybe_wrap_dim(dim, self.dim()), index, values, mode);
}

template <Tensor& (*check)(const Tensor&, int64_t, const Tensor&, const Tensor&, Tensor&),
          Mode mode>
bool ScatterTensor(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
                   Tensor out) {
  return ScatterOver(self, dim, index, source, check(self, dim, index, source, out), mode);
}

bool ScatterScalar(const Tensor& self, int64_t dim, const Tensor& index, const Scalar& value,
                   Tensor out) {
  meta::scatter_outf(self, dim, index, value, out);
  const Tensor source = out.new_empty({});
  return Fits(value, out.scalar_type()) && Fill(source, value) &&
         ScatterOver(self, dim, index, source.expand(index.sizes()), out, Mode::kAssign);
}

bool IndexAdd(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& source,
              const Scalar& alpha, Tensor out) {
  meta::index_add_outf(self, dim, index, source, alpha, out);
  if (!alpha.equal(1) || self.dim() == 0 || source.dim() != self.dim()) return false;
  dim = at::maybe_wrap_dim(dim, self.dim());
  return ScatterOver(self, dim, Spread(index, dim, source), source, out, Mode::kAccumulate);
}

bool IndexPut(const Tensor& self, const IndexList& indices, const Tensor& values, bool accumulate,
              bool /*unsafe*/) {
  const auto selection = Writable(self, {values}) ? Selection::Of(self, indices) : std::nullopt;
  // Merging the indexed dimensions may have copied `self`.
  if (!selection || !selection->table.is_alias_of(self) ||
      !at::is_expandable_to(values.sizes(), selection->shape)) {
    return false;
  }
  const Tensor flat =
      values.to(self.device()).expand(selection->shape).reshape(selection->flat_shape);
  return Scatter(selection->table, selection->dim, Spread(selection->index, selection->dim, flat),
                 flat, accumulate ? Mode::kAccumulate : Mode::kAssign, Negatives::kWrap);
}

std::optional<Tensor> EmbeddingBackward(const Tensor& grad, const Tensor& indices, int64_t count,
                                        int64_t padding, bool scale_by_frequency) {
  if (scale_by_frequency || grad.dim() == 0 || grad.numel() == 0 || count < 1 ||
      grad.numel() != indices.numel() * grad.size(-1) || !IsIn(grad.scalar_type(), kFloats)) {
    return {};
  }
  const Tensor rows = grad.reshape({-1, grad.size(-1)});
  Tensor out = grad.new_zeros({count, grad.size(-1)});
  if (!Scatter(out, 0, Spread(indices, 0, rows), rows, Mode::kAccumulate)) return {};
  if (0 <= padding && padding < count) out[padding].zero_();
  return out;
}

const AdapterTable kScatter(
    TENON_KERNEL(scatter),
    {
        {"scatter.src_out", Typed(ScatterTensor<meta::scatter_outf, Mode::kAssign>)},
        {"scatter_add.out", Typed(ScatterTensor<meta::scatter_add_outf, Mode::kAccumulate>)},
        {"scatter.value_out", Typed(ScatterScalar)},
        {"index_add.out", Typed(IndexAdd)},
        {"_index_put_impl_", Typed(IndexPut)},
        {"embedding_dense_backward", Typed(EmbeddingBackward)},
    });

bool Concatenate(const std::vector<Tensor>& parts, int64_t dim, Tensor out) {
  meta::cat_outf(parts, dim, out);
  if (!IsIn(out.scalar_type(), kAnyDtype) || !Writable(out, parts)) return false;
  int64_t start = 0;
  for (const Tensor& part : parts) {
    if (part.numel() == 0) continue;  // ATen lets such a part have another rank.
    out.narrow(dim, start, part.size(dim)).copy_(part);
    start += part.size(dim);
  }
  return true;
}

const AdapterTable kCast(TENON_KERNEL(cast), {{"cat.out", Typed(Concatenate)}});

enum class Side { kLower, kUpper };

template <Tensor& (*check)(const Tensor&, int64_t, Tensor&), Side side>
bool Triangle(const Tensor& self, int64_t diagonal, Tensor out) {
  check(self, diagonal, out);
  const int64_t height = self.size(-2), width = self.size(-1);
  const Tensor edge = Ramp(self, height, std::clamp(diagonal, -height, width), 1);
  const Tensor columns = Ramp(self, width, 0, 1);
  if (!edge.defined()) return false;
  std::pair<Input, Input> ordered(columns, edge.unsqueeze(1));
  if (side == Side::kUpper) std::swap(ordered.first, ordered.second);
  const Tensor kept = Mapped(TENON_LE, at::kLong, NewTensor(self, {height, width}, at::kBool),
                             {ordered.first, ordered.second});
  return Map(TENON_WHERE, self.scalar_type(), out, {kept, self, Scalar(0)});
}

const AdapterTable kTriangles(TENON_KERNEL(elementwise),
                              {{"tril.out", Typed(Triangle<meta::tril_outf, Side::kLower>)},
                               {"triu.out", Typed(Triangle<meta::triu_outf, Side::kUpper>)}});

}  // namespace
}  // namespace tenon
