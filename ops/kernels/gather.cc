// Operators that pick elements by index.
#include <ATen/WrapDimUtils.h>
#include <ATen/core/IListRef.h>
#include <ATen/ops/gather_meta_dispatch.h>
#include <ATen/ops/index_meta_dispatch.h>

#include "ops/kernels/indexing.h"

namespace tenon {
namespace {

namespace meta = at::meta;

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

// ATen would copy indices from the CPU itself, and wait for the stream to do so. It would also warn
// of a mask of bytes twice, here and in the `out` overload.
std::optional<Tensor> IndexByPlainer(const Tensor& self, const IndexList& indices) {
  if (self.is_cpu()) return {};
  IndexList moved;
  bool any = false;
  for (std::optional<Tensor> index : indices) {
    if (index && index->defined() && index->is_cpu() && IsIndex(*index)) {
      index = index->to(self.device(), /*non_blocking=*/!index->is_pinned());
      any = true;
    } else if (index && index->defined() && index->dtype() == at::kByte) {
      TORCH_WARN(
          "indexing with dtype torch.uint8 is now deprecated, please use a dtype torch.bool "
          "instead.");
      index = index->ne(0);
      any = true;
    }
    moved.push_back(index);
  }
  return any ? std::optional(self.index(moved)) : std::nullopt;
}

const AdapterTable kGather(TENON_KERNEL(gather), {
                                                     {"gather.out", Typed(GatherInto)},
                                                     {"index_select", Typed(IndexSelect)},
                                                     {"index.Tensor", Typed(IndexByPlainer)},
                                                     {"index.Tensor_out", Typed(Index)},
                                                 });

}  // namespace
}  // namespace tenon
