// Operators that place elements by index.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/index_add_meta_dispatch.h>
#include <ATen/ops/scatter_add_meta_dispatch.h>
#include <ATen/ops/scatter_meta_dispatch.h>

#include "ops/kernels/indexing.h"

namespace tenon {
namespace {

namespace meta = at::meta;

enum class Mode { kAssign, kAccumulate };

bool Scatter(const Tensor& table, int64_t dim, const Tensor& index, const Tensor& values, Mode mode,
             Negatives negatives = Negatives::kRefused) {
  if (table.numel() == 0 || !IsIndex(index) || table.dtype() != values.dtype() ||
      !Writable(table, {index, values})) {
    return false;
  }
  KernelCall call(table.device());
  const TenonIndex arguments = {.table = call.Out(table),
                                .index = call.In(index),
                                .values = call.In(values),
                                .dim = int32_t(dim),
                                .wrap = negatives == Negatives::kWrap,
                                .accumulate = mode == Mode::kAccumulate};
  // A driver's order of duplicate indices may repeat, yet differ from the one that torch promises.
  return at::globalContext().deterministicAlgorithms()
             ? call.RunPortable(&TenonKernels::scatter, arguments)
             : call.Run(&TenonKernels::scatter, arguments);
}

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
  if (!selection || !at::is_expandable_to(values.sizes(), selection->shape)) return false;
  const Tensor flat = values.to(self.device(), /*non_blocking=*/!values.is_pinned())
                          .expand(selection->shape)
                          .reshape(selection->flat_shape);
  const Tensor &table = selection->table, &moved = selection->moved;
  if (!Scatter(table, selection->dim, Spread(selection->index, selection->dim, flat), flat,
               accumulate ? Mode::kAccumulate : Mode::kAssign, Negatives::kWrap)) {
    return false;
  }
  if (!table.is_alias_of(self)) moved.copy_(table.reshape(moved.sizes()));
  return true;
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

}  // namespace
}  // namespace tenon
