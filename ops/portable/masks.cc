// Operators that select by a mask. Where a result's size depends on it, the host waits, as on CUDA.
#include <ATen/ExpandUtils.h>
#include <ATen/core/IListRef.h>
#include <ATen/ops/index_meta_dispatch.h>

#include <algorithm>

#include "ops/kernels/indexing.h"
#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

// For each element of a mask, in row-major order, how many up to and including it are set.
Tensor RunningCount(const Tensor& mask) { return mask.reshape(-1).cumsum(0).view(mask.sizes()); }

int64_t LastOf(const Tensor& counts) {
  return counts.numel() == 0 ? 0 : counts.view(-1)[-1].item<int64_t>();
}

bool IsMask(const Tensor& mask) { return Is(mask, kBools); }

// Writes a row of coordinates for each set element that `out` has room for.
void Locate(Call& call, const Tensor& mask, const Tensor& counts, const Tensor& out) {
  const Dims shape = DimsOf(mask.sizes());
  for (int64_t d = 0; d < mask.dim() && out.numel() > 0; ++d) {
    Map(call, TENON_INT64, shape, {"if (set && count <= rows) put(out, (count - 1) * stride, i);"},
        {Index("count", ViewOf(counts)), Index("set", ViewOf(mask)), Coordinate("i", shape, d),
         Ref("out", ViewOf(out).Selected(1, d).As({}, {})), Long("stride", out.stride(0)),
         Long("rows", out.size(0))});
  }
}

Maybe Nonzero(const Tensor& self) {
  if (!Is(self, kAnyDtype)) return {};
  const Tensor mask = IsMask(self) ? self : self.ne(0), counts = RunningCount(mask);
  // Column by column in memory, as ATen has it.
  const int64_t rows = LastOf(counts);
  const Tensor out = counts.new_empty_strided({rows, self.dim()}, {1, std::max<int64_t>(rows, 1)});
  return Made(out, [&](Call& call) { Locate(call, mask, counts, out); });
}

Maybe NonzeroOfSize(const Tensor& self, int64_t size, int64_t filler) {
  if (!Is(self, kAnyDtype) || size < 0) return {};
  const Tensor mask = self.ne(0), counts = RunningCount(mask),
               out = counts.new_full({size, self.dim()}, filler);
  return Made(out, [&](Call& call) { Locate(call, mask, counts, out); });
}

Maybe MaskedSelect(const Tensor& self, const Tensor& given) {
  if (!Is(self, kAnyDtype) || !IsMask(given) || !at::are_expandable(self.sizes(), given.sizes()))
    return {};
  const Tensor mask = given.expand(at::infer_size(self.sizes(), given.sizes())),
               counts = RunningCount(mask);
  const Tensor out = self.new_empty({LastOf(counts)});
  return Made(out, [&](Call& call) {
    const View in = Bits(ViewOf(self.expand(mask.sizes()))), line = Bits(ViewOf(out));
    Map(call, TENON_INT64, in.shape, {"if (set) put(out, (count - 1) * stride, x);"},
        {Index("count", Parts(ViewOf(counts))), Index("set", Parts(ViewOf(mask))), In("x", in),
         Ref("out", line.Selected(0, 0)), Long("stride", line.strides[0])});
  });
}

bool MaskedScatter(const Tensor& self, const Tensor& given, const Tensor& source) {
  if (!Is(self, kAnyDtype) || !IsMask(given) || !Is(source, kAnyDtype) ||
      source.dtype() != self.dtype() || !at::is_expandable_to(given.sizes(), self.sizes()) ||
      !Writable(self, {given, source})) {
    return false;
  }
  const Tensor mask = given.expand(self.sizes()), counts = RunningCount(mask),
               values = source.reshape(-1);
  return Run({self}, [&](Call& call) {
    const View out = Bits(ViewOf(self)), line = Bits(ViewOf(values));
    Map(call, TENON_INT64, out.shape,
        {"if (set && count > length) report(fault, length, 0); else if (set) put(out, 0, get(line, "
         "(count - 1) * stride));"},
        {Ref("out", out), Index("count", Parts(ViewOf(counts))), Index("set", Parts(ViewOf(mask))),
         Ref("line", line.Selected(0, 0)), Long("stride", line.strides[0]),
         Long("length", values.numel()),
         Fault(call, TENON_INVALID,
               "Number of elements of source < number of ones in mask: the source has {}")});
  });
}

// ---- Indexing that the table's adapters leave: masks, and nothing to select

// With the coordinates of each mask in its place. Nothing if there is none, or one does not fit.
std::optional<IndexList> WithoutMasks(const Tensor& self, const IndexList& list) {
  IndexList plain;
  bool any = false;
  for (size_t i = 0; i < list.size(); ++i) {
    const Tensor index = list.get(i).value_or(Tensor());
    if (!index.defined() || index.dtype() != at::kBool) {
      plain.push_back(list.get(i));
      continue;
    }
    if (index.dim() == 0 || std::ssize(plain) + index.dim() > self.dim() ||
        self.sizes().slice(plain.size(), index.dim()) != index.sizes()) {
      return {};
    }
    for (const Tensor& coordinates : index.nonzero().unbind(1)) plain.push_back(coordinates);
    any = true;
  }
  return any ? std::optional(plain) : std::nullopt;
}

// The shape of self[list] if the indices are empty. ATen would check no others.
std::optional<Integers> EmptyShape(const Tensor& self, const IndexList& list) {
  bool empty = false;
  for (size_t i = 0; i < list.size(); ++i) {
    const Tensor index = list.get(i).value_or(Tensor());
    if (index.defined() && !IsIndex(index)) return {};
    empty |= index.defined() && index.numel() == 0;
  }
  return empty ? std::optional(at::meta::index(self, list).sizes().vec()) : std::nullopt;
}

Maybe IndexByMask(const Tensor& self, const IndexList& list) {
  if (!Is(self, kAnyDtype)) return {};
  if (const auto shape = EmptyShape(self, list)) return self.new_empty(*shape);
  const auto plain = WithoutMasks(self, list);
  return plain ? std::optional(self.index(*plain)) : std::nullopt;
}

bool PutByMask(const Tensor& self, const IndexList& list, const Tensor& values, bool accumulate,
               bool /*unsafe*/) {
  if (!Is(self, kAnyDtype) || values.dtype() != self.dtype()) return false;
  if (const auto shape = EmptyShape(self, list))
    return at::is_expandable_to(values.sizes(), *shape);
  // One value under one mask needs no wait.
  const Tensor first = list.size() == 1 ? list.get(0).value_or(Tensor()) : Tensor();
  if (IsMask(first) && !accumulate && values.dim() == 0 && Apart(self, first) &&
      first.dim() <= self.dim() && self.sizes().slice(0, first.dim()) == first.sizes()) {
    Integers shape = first.sizes().vec();
    shape.resize(self.dim(), 1);
    return self.masked_fill_(first.reshape(shape), values).defined();
  }
  const auto plain = WithoutMasks(self, list);
  return plain && self.index_put_(*plain, values, accumulate).defined();
}

Maybe RepeatedPositions(const Tensor& repeats, std::optional<int64_t> size) {
  if (!Is(repeats, kIntegers) || !IsIndex(repeats) || repeats.dim() != 1) return {};
  if (repeats.numel() == 0) return repeats.new_empty({0});
  const Tensor ends = repeats.cumsum(0);
  if (size ? *size < 0 : repeats.min().item<int64_t>() < 0) return {};
  const Tensor out = repeats.new_empty({size ? *size : LastOf(ends)});
  return Made(out, [&](Call& call) {
    const Dims lines = {ends.numel()}, shape = {out.numel()};
    Map(call, TENON_INT64, lines,
        {"if (count < 0 || (i == last && end != size)) report(fault, size, 0);"},
        {In("count", repeats), In("end", ends), Position("i", lines), Long("last", lines[0] - 1),
         Long("size", shape[0]),
         Fault(call, TENON_INVALID,
               "repeats can not be negative, and must add up to the output_size of {}")});
    Map(call, TENON_INT64, shape,
        Formula("least(rank_in(ends, 1, length, i, 1), length - 1)", "search.cl"),
        {Ref("out", out), Ref("ends", ViewOf(ends).As({}, {})), Position("i", shape),
         Long("length", lines[0])},
        16);
  });
}

const PortableTable kMasks("Masks", {
                                        {"nonzero", Typed(Nonzero)},
                                        {"nonzero_static", Typed(NonzeroOfSize)},
                                        {"masked_select", Typed(MaskedSelect)},
                                        {"masked_scatter_", Typed(MaskedScatter)},
                                        {"index.Tensor", Typed(IndexByMask)},
                                        {"_index_put_impl_", Typed(PutByMask)},
                                        {"repeat_interleave.Tensor", Typed(RepeatedPositions)},
                                    });

}  // namespace
}  // namespace tenon::portable
