// cat, as a copy for each part. copy_ itself is in ops/copy.cc, since it also runs without this
// kernel.
#include <ATen/core/IListRef.h>
#include <ATen/ops/cat_meta_dispatch.h>

#include "ops/kernels/common.h"

namespace tenon {
namespace {

bool Concatenate(const std::vector<Tensor>& parts, int64_t dim, Tensor out) {
  at::meta::cat_outf(parts, dim, out);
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

}  // namespace
}  // namespace tenon
