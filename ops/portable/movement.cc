// Operators that move elements, and the sums that are their gradients.
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/core/IListRef.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

Maybe Flip(const Tensor& self, const Integers& dims) {
  if (!Is(self, kAnyDtype)) return {};
  const auto listed = at::dim_list_to_bitset(dims, self.dim());
  const Tensor out = at::empty_like(self);
  return Made(out, [&](Call& call) {
    View in = ViewOf(self);
    for (int d = 0; d < in.rank(); ++d) {
      if (!listed[d]) continue;
      in = in.Narrowed(d, in.shape[d] - 1, in.shape[d]);
      in.strides[d] *= -1;
    }
    Copy(call, ViewOf(out), in);
  });
}

Maybe Roll(const Tensor& self, const Integers& shifts, const Integers& dims) {
  if (!Is(self, kAnyDtype) || shifts.empty() || shifts.size() != std::max<size_t>(dims.size(), 1))
    return {};
  if (dims.empty()) return self.reshape(-1).roll(shifts, 0).view(self.sizes());
  Tensor in = self;
  for (size_t i = 0; i < dims.size(); ++i) {
    const int64_t size = std::max<int64_t>(in.size(dims[i]), 1),
                  moved = (shifts[i] % size + size) % size;
    const Tensor out = NewTensor(in, in.sizes(), in.suggest_memory_format());
    out.slice(dims[i], moved).copy_(in.slice(dims[i], 0, size - moved));
    out.slice(dims[i], 0, moved).copy_(in.slice(dims[i], size - moved));
    in = out;
  }
  return in;
}

// [..., C * r * r, H, W] and [..., C, H * r, W * r], both as [..., C, r, r, H, W].
Two PixelViews(const Tensor& deep, const Tensor& wide, int64_t r) {
  const int64_t height = deep.size(-2), width = deep.size(-1);
  return {deep.unflatten(-3, {wide.size(-3), r, r}),
          wide.unflatten(-1, {width, r})
              .unflatten(-3, {height, r})
              .movedim(Integers{-3, -1}, Integers{-4, -3})};
}

template <bool widens>
Maybe ShufflePixels(const Tensor& self, int64_t r) {
  if (!Is(self, kAnyDtype) || self.dim() < 3 || r < 1 || r > INT32_MAX ||
      (widens ? self.size(-3) % (r * r) : self.size(-2) % r + self.size(-1) % r) != 0) {
    return {};
  }
  Integers shape = self.sizes().vec();
  int64_t* last = &shape.back();
  last[-2] = widens ? last[-2] / (r * r) : last[-2] * r * r;
  for (const int d : {-1, 0}) last[d] = widens ? last[d] * r : last[d] / r;
  Tensor out = NewTensor(self, shape, self.suggest_memory_format());
  const auto [deep, wide] = widens ? PixelViews(self, out, r) : PixelViews(out, self, r);
  (widens ? wide : deep).copy_(widens ? deep : wide);
  return out;
}

Maybe ShuffleChannels(const Tensor& self, int64_t groups) {
  if (!Is(self, kAnyDtype) || self.dim() < 3 || groups < 1 || self.numel() == 0 ||
      self.size(1) % groups != 0)
    return {};
  Tensor out = NewTensor(self, self.sizes(), self.suggest_memory_format());
  out.unflatten(1, {-1, groups}).copy_(self.unflatten(1, {groups, -1}).transpose(1, 2));
  return out;
}

Maybe NarrowedCopy(const Tensor& self, int64_t dim, int64_t start, int64_t length) {
  return self.narrow(dim, start, length).clone(at::MemoryFormat::Contiguous);
}

Maybe Stack(const std::vector<Tensor>& parts, int64_t dim) {
  std::vector<Tensor> slices;
  for (const Tensor& part : parts) {
    if (part.sizes() != parts[0].sizes()) return {};
    slices.push_back(part.unsqueeze(dim));
  }
  return parts.empty() ? std::nullopt : Maybe(at::_ops::cat::call(slices, dim));
}

// In one launch, where the table's adapter takes four.
template <bool upper>
bool Triangle(const Tensor& self, int64_t diagonal, Tensor out) {
  if (!Is(self, kAnyDtype) || self.dim() < 2 || !Alike(self, out) ||
      !(Apart(out, self) || SameView(out, self)))
    return false;
  return Run({out}, [&](Call& call) {
    const View to = Bits(ViewOf(out));
    Dims strides(to.rank());
    strides[to.rank() - 3] = -1, strides[to.rank() - 2] = 1;
    Compute(call, TENON_INT64, to,
            upper ? "above >= diagonal ? x : 0" : "above <= diagonal ? x : 0",
            {In("x", Bits(ViewOf(self))), Position("above", to.shape, strides),
             Long("diagonal", diagonal)});
  });
}

// Each element is the sum of its copies in the windows that hold it.
Maybe UnfoldBackward(const Tensor& grad, const Integers& shape, int64_t dim, int64_t size,
                     int64_t step) {
  if (!Is(grad, kFloats) || step < 1 || size < 0) return {};
  const Tensor out = grad.new_empty(shape);
  if (out.unfold(dim, size, step).sizes() != grad.sizes()) return {};
  if (shape.empty()) return grad.sum();
  dim = at::maybe_wrap_dim(dim, out.dim());
  return Made(out, [&](Call& call) {
    const View windows = ViewOf(grad), to = ViewOf(out);
    Map(call, Wide(grad), to.shape,
        {"T sum = 0; for (i64 w = i < size ? 0 : (i - size) / by + 1; w <= least(i / by, windows - "
         "1); ++w) "
         "sum += get(grad, w * across + (i - w * by) * along); put(out, 0, sum);"},
        {Ref("out", to), Ref("grad", Starts(windows.Selected(to.rank(), 0), dim)),
         Coordinate("i", to.shape, dim), Long("size", size), Long("by", step),
         Long("windows", grad.size(dim)), Long("across", grad.stride(dim)),
         Long("along", grad.stride(-1))},
        CeilDiv(size, step));
  });
}

// ---- Patches of an image

struct Patches {
  // Nothing if the numbers are wrong, or no patch fits.
  static std::optional<Patches> Of(at::IntArrayRef image, const Integers& size,
                                   const Integers& dilation, const Integers& padding,
                                   const Integers& stride) {
    for (const Integers* list : {&size, &dilation, &padding, &stride}) {
      if (list->size() != 2 || !Spatial(*list, 2, list == &padding ? 0 : 1, 0)) return {};
    }
    Patches patches{size, dilation, padding, stride};
    for (const int d : {0, 1}) {
      const int64_t room = image[d] + 2 * padding[d] - dilation[d] * (size[d] - 1);
      if (room < 1 || image[d] < 1) return {};
      patches.count.push_back((room - 1) / stride[d] + 1);
    }
    return patches;
  }

  // [..., C * kh * kw, L] as [..., C, kh, kw, rows, columns].
  View Unfolded(const Tensor& columns) const {
    return ViewOf(columns.unflatten(-1, count).unflatten(
        -3, {columns.size(-2) / (size[0] * size[1]), size[0], size[1]}));
  }

  Integers size, dilation, padding, stride, count;
};

Maybe ImageToColumns(const Tensor& self, const Integers& size, const Integers& dilation,
                     const Integers& padding, const Integers& stride) {
  if (!Is(self, kFloats) || self.dim() < 3 || self.dim() > 4 || self.size(-3) == 0) return {};
  const auto patches =
      Patches::Of(self.sizes().slice(self.dim() - 2), size, dilation, padding, stride);
  if (!patches) return {};
  Integers shape = self.sizes().slice(0, self.dim() - 1).vec();
  shape.end()[-2] *= size[0] * size[1], shape.back() = patches->count[0] * patches->count[1];
  const Tensor out = self.new_empty(shape);
  return Made(out, [&](Call& call) {
    const View to = patches->Unfolded(out);
    const int first = to.rank() - 4;
    const auto along = [&](int d) {
      return With(With(Dims(to.rank()), first + d, dilation[d]), first + 2 + d, stride[d]);
    };
    Compute(
        call, Wide(self), to,
        "(y -= top) >= 0 && y < height && (x -= left) >= 0 && x < width ? get(image, y * down + x "
        "* across) : 0",
        {Ref("image",
             Unsqueezed(Unsqueezed(Starts(Starts(ViewOf(self), first), first + 1), first), first)),
         Position("y", to.shape, along(0)), Position("x", to.shape, along(1)),
         Long("top", padding[0]), Long("left", padding[1]), Long("height", self.size(-2)),
         Long("width", self.size(-1)), Long("down", self.stride(-2)),
         Long("across", self.stride(-1))});
  });
}

Maybe ColumnsToImage(const Tensor& self, const Integers& image, const Integers& size,
                     const Integers& dilation, const Integers& padding, const Integers& stride) {
  if (!Is(self, kFloats) || self.dim() < 2 || self.dim() > 3 || self.size(-2) == 0 ||
      image.size() != 2)
    return {};
  const auto patches = Patches::Of(image, size, dilation, padding, stride);
  if (!patches || self.size(-2) % (size[0] * size[1]) != 0 ||
      self.size(-1) != patches->count[0] * patches->count[1])
    return {};
  Integers shape = self.sizes().vec();
  shape.end()[-2] /= size[0] * size[1], shape.back() = image[0];
  shape.push_back(image[1]);
  const Tensor out = self.new_empty(shape);
  return Made(out, [&](Call& call) {
    const View from = patches->Unfolded(self), to = ViewOf(out);
    const int first = to.rank() - 2;
    const auto pair = [](std::string_view name, const int64_t* two) {
      return Longs(name, {two[0], two[1]});
    };
    Map(call, Wide(self), to.shape, Body("windows.cl", "COLUMNS_TO_IMAGE"),
        {Ref("out", to),
         Ref("columns",
             Starts(Starts(from.Selected(first, 0).Selected(first, 0), first), first + 1)),
         Coordinate("y", to.shape, -2), Coordinate("x", to.shape, -1), pair("size", size.data()),
         pair("dilation", dilation.data()), pair("padding", padding.data()),
         pair("stride", stride.data()), pair("count", patches->count.data()),
         pair("tap_steps", from.strides.data() + first),
         pair("patch_steps", from.strides.data() + first + 2)},
        size[0] * size[1]);
  });
}

const PortableTable kMovement("Moving elements",
                              {
                                  {"flip", Typed(Flip)},
                                  {"roll", Typed(Roll)},
                                  {"pixel_shuffle", Typed(ShufflePixels<true>)},
                                  {"pixel_unshuffle", Typed(ShufflePixels<false>)},
                                  {"channel_shuffle", Typed(ShuffleChannels)},
                                  {"native_channel_shuffle", Typed(ShuffleChannels)},
                                  {"narrow_copy", Typed(NarrowedCopy)},
                                  {"_stack", Typed(Stack)},
                                  {"tril.out", Typed(Triangle<false>)},
                                  {"triu.out", Typed(Triangle<true>)},
                                  {"unfold_backward", Typed(UnfoldBackward)},
                                  {"im2col", Typed(ImageToColumns)},
                                  {"col2im", Typed(ColumnsToImage)},
                              });

}  // namespace
}  // namespace tenon::portable
