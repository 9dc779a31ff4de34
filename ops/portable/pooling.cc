// Max and average pooling, fixed and adaptive, in two and three dimensions. ATen builds those in
// one dimension on them.
#include <algorithm>

#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

// All as if over three dimensions.
struct Pool {
  static std::optional<Pool> Of(const Tensor& self, int64_t dims) {
    if (!Is(self, kFloats) || self.dim() < dims + 1 || self.dim() > dims + 2 ||
        std::ranges::count(self.sizes().slice(self.dim() - dims - 1), 0) != 0) {
      return {};
    }
    Pool pool{.self = self, .dims = dims};
    for (int64_t d = 1; d <= dims; ++d) pool.image[3 - d] = self.size(-d);
    // ATen keeps the layout of a batch of images.
    if (dims == 2) pool.format = self.suggest_memory_format();
    return pool;
  }

  static std::optional<Pool> Adaptive(const Tensor& self, int64_t dims, const Integers& sizes) {
    auto pool = Of(self, dims);
    const auto pooled = Spatial(sizes, dims, 0, 1);
    if (!pool || !pooled || std::ssize(sizes) != dims) return {};
    pool->pooled = *pooled, pool->adaptive = true;
    return pool;
  }

  static std::optional<Pool> Fixed(const Tensor& self, int64_t dims, const Integers& size,
                                   const Integers& stride, const Integers& padding,
                                   const Integers& dilation, bool rounds_up) {
    auto pool = Of(self, dims);
    const auto sizes = Spatial(size, dims, 1, 1),
               strides = Spatial(stride.empty() ? size : stride, dims, 1, 1);
    const auto paddings = Spatial(padding, dims, 0, 0), dilations = Spatial(dilation, dims, 1, 1);
    if (!pool || !sizes || !strides || !paddings || !dilations) return {};
    pool->size = *sizes, pool->stride = *strides, pool->padding = *paddings,
    pool->dilation = *dilations;
    for (int d = 0; d < 3; ++d) {
      const int64_t by = pool->stride[d], pad = pool->padding[d], length = pool->image[d];
      const int64_t room =
          length + 2 * pad - pool->dilation[d] * (pool->size[d] - 1) - 1 + (rounds_up ? by - 1 : 0);
      if (room < 0 || pad > pool->size[d] / 2) return {};
      // The last window must start in the image, or in the padding before it.
      pool->pooled[d] = room / by + 1 - (rounds_up && room / by * by >= length + pad);
    }
    return pool;
  }

  Integers PooledShape() const {
    Integers shape = self.sizes().vec();
    std::copy(pooled.end() - dims, pooled.end(), shape.end() - dims);
    return shape;
  }

  // Runs a body for each element of `out`, which reads from the images of `in`.
  void Run(Call& call, std::string_view body, const Tensor& out, const Tensor& in,
           Operands operands) const {
    const View to = WithThree(ViewOf(out), dims);
    const auto [first, steps] = Images(in);
    operands.insert(
        operands.begin(),
        {Ref("out", to), Ref("in", first), Longs("steps", steps), Coordinate("z", to.shape, -3),
         Coordinate("y", to.shape, -2), Coordinate("x", to.shape, -1), Longs("image", image),
         Longs("pooled", pooled), Longs("size", size), Longs("stride", stride),
         Longs("padding", padding), Longs("dilation", dilation), Define("ADAPTIVE", adaptive)});
    Map(call, Wide(self), to.shape, Body("windows.cl", body), operands,
        std::max(size[0] * size[1] * size[2], in.numel() / std::max<int64_t>(out.numel(), 1)));
  }

  // The first element of each image, and the strides within one.
  std::pair<View, Triple> Images(const Tensor& tensor) const {
    View view = WithThree(ViewOf(tensor), dims);
    Triple steps;
    for (int d = 0; d < 3; ++d) {
      steps[d] = view.strides[view.rank() - 3 + d];
      view = Starts(view, view.rank() - 3 + d);
    }
    return {view, steps};
  }

  Tensor self;
  int64_t dims;
  at::MemoryFormat format = at::MemoryFormat::Contiguous;
  bool adaptive = false;
  Triple image{1, 1, 1}, pooled, size{1, 1, 1}, stride{1, 1, 1}, padding{}, dilation{1, 1, 1};
};
using MaybePool = std::optional<Pool>;

std::optional<Two> Largest(const MaybePool& pool) {
  if (!pool) return {};
  const Tensor out = NewTensor(pool->self, pool->PooledShape(), pool->format);
  const Tensor indices =
      out.new_empty_strided(out.sizes(), out.strides(), out.options().dtype(at::kLong));
  return Made(Two(out, indices), [&](Call& call) {
    pool->Run(call, "MAX_POOL", out, pool->self,
              {Ref("indices", WithThree(ViewOf(indices), pool->dims))});
  });
}

Maybe Gradient(const MaybePool& pool, std::string_view body, const Tensor& grad,
               const std::function<Operands()>& more) {
  if (!pool || !IsAbsentOr(grad, pool->PooledShape(), pool->self.scalar_type()) ||
      std::ranges::count(pool->pooled, 0) != 0)
    return {};
  const Tensor out = NewTensor(pool->self, pool->self.sizes(), pool->format);
  return Made(out, [&](Call& call) { pool->Run(call, body, out, grad, more()); });
}

Maybe LargestBackward(const MaybePool& pool, const Tensor& grad, const Tensor& indices) {
  if (!IsAbsentOr(indices, grad.sizes(), at::kLong)) return {};
  return Gradient(pool, "MAX_POOL_BACKWARD", grad, [&] {
    const auto [first, steps] = pool->Images(indices);
    return Operands{Ref("indices", first), Longs("index_steps", steps)};
  });
}

// Without `grad`, the forward pass.
Maybe Average(const MaybePool& pool, const Tensor& grad, bool counts_padding = true,
              std::optional<int64_t> divisor = {}) {
  if (!pool || divisor == 0) return {};
  const auto more = [&] {
    return Operands{Long("counts_padding", counts_padding), Long("divisor", divisor.value_or(0))};
  };
  if (grad.defined()) return Gradient(pool, "AVERAGE_POOL_BACKWARD", grad, more);
  const Tensor out = NewTensor(pool->self, pool->PooledShape(), pool->format);
  return Made(out, [&](Call& call) { pool->Run(call, "AVERAGE_POOL", out, pool->self, more()); });
}

template <int dims>
struct Pooling {
  using List = const Integers&;

  static MaybePool OfMax(const Tensor& self, List size, List stride, List padding, List dilation,
                         bool rounds_up) {
    auto pool = Pool::Fixed(self, dims, size, stride, padding, dilation, rounds_up);
    if (pool && self.dim() == dims + 2) pool->format = self.suggest_memory_format();
    return pool;
  }
  static std::optional<Two> Max(const Tensor& self, List size, List stride, List padding,
                                List dilation, bool rounds_up) {
    return Largest(OfMax(self, size, stride, padding, dilation, rounds_up));
  }
  static Maybe MaxBackward(const Tensor& grad, const Tensor& self, List size, List stride,
                           List padding, List dilation, bool rounds_up, const Tensor& indices) {
    return LargestBackward(OfMax(self, size, stride, padding, dilation, rounds_up), grad, indices);
  }

  static Maybe MeanBackward(const Tensor& grad, const Tensor& self, List size, List stride,
                            List padding, bool rounds_up, bool counts_padding,
                            std::optional<int64_t> divisor) {
    const auto pool = Pool::Fixed(self, dims, size, stride, padding, {1}, rounds_up);
    // ATen refuses a window that is larger than a volume, whatever the padding.
    if (pool && dims == 3 && !std::ranges::equal(pool->size, pool->image, std::less_equal()))
      return {};
    return Average(pool, grad, counts_padding, divisor);
  }
  static Maybe Mean(const Tensor& self, List size, List stride, List padding, bool rounds_up,
                    bool counts_padding, std::optional<int64_t> divisor) {
    return MeanBackward({}, self, size, stride, padding, rounds_up, counts_padding, divisor);
  }

  static MaybePool Towards(const Tensor& grad, const Tensor& self) {
    return grad.dim() == self.dim() && grad.dim() > dims
               ? Pool::Adaptive(self, dims, grad.sizes().slice(grad.dim() - dims).vec())
               : std::nullopt;
  }
  static std::optional<Two> AdaptiveMax(const Tensor& self, List sizes) {
    return Largest(Pool::Adaptive(self, dims, sizes));
  }
  static Maybe AdaptiveMaxBackward(const Tensor& grad, const Tensor& self, const Tensor& indices) {
    return LargestBackward(Towards(grad, self), grad, indices);
  }
  static Maybe AdaptiveMean(const Tensor& self, List sizes) {
    return Average(Pool::Adaptive(self, dims, sizes), {});
  }
  static Maybe AdaptiveMeanBackward(const Tensor& grad, const Tensor& self) {
    return Average(Towards(grad, self), grad);
  }

  static Maybe Unpool(const Tensor& self, const Tensor& indices, List sizes) {
    const auto pool = Pool::Adaptive(self, dims, sizes);
    if (!pool || !IsAbsentOr(indices, self.sizes(), at::kLong) || std::ranges::count(sizes, 0) != 0)
      return {};
    const Tensor out = self.new_zeros(pool->PooledShape());
    out.flatten(-dims).scatter_(-1, indices.flatten(-dims), self.flatten(-dims));
    return out.contiguous(pool->format);
  }
  static Maybe UnpoolVolume(const Tensor& self, const Tensor& indices, List sizes, List stride,
                            List padding) {
    return stride.size() == 3 && padding.size() == 3 && Spatial(stride, 3, 1, 1)
               ? Unpool(self, indices, sizes)
               : std::nullopt;
  }
};

const PortableTable kPooling(
    "Pooling", {
                   {"max_pool2d_with_indices", Typed(Pooling<2>::Max)},
                   {"max_pool3d_with_indices", Typed(Pooling<3>::Max)},
                   {"max_pool2d_with_indices_backward", Typed(Pooling<2>::MaxBackward)},
                   {"max_pool3d_with_indices_backward", Typed(Pooling<3>::MaxBackward)},
                   {"avg_pool2d", Typed(Pooling<2>::Mean)},
                   {"avg_pool3d", Typed(Pooling<3>::Mean)},
                   {"avg_pool2d_backward", Typed(Pooling<2>::MeanBackward)},
                   {"avg_pool3d_backward", Typed(Pooling<3>::MeanBackward)},
                   {"adaptive_max_pool2d", Typed(Pooling<2>::AdaptiveMax)},
                   {"adaptive_max_pool3d", Typed(Pooling<3>::AdaptiveMax)},
                   {"adaptive_max_pool2d_backward", Typed(Pooling<2>::AdaptiveMaxBackward)},
                   {"adaptive_max_pool3d_backward", Typed(Pooling<3>::AdaptiveMaxBackward)},
                   {"_adaptive_avg_pool2d", Typed(Pooling<2>::AdaptiveMean)},
                   {"_adaptive_avg_pool3d", Typed(Pooling<3>::AdaptiveMean)},
                   {"_adaptive_avg_pool2d_backward", Typed(Pooling<2>::AdaptiveMeanBackward)},
                   {"_adaptive_avg_pool3d_backward", Typed(Pooling<3>::AdaptiveMeanBackward)},
                   {"max_unpool2d", Typed(Pooling<2>::Unpool)},
                   {"max_unpool3d", Typed(Pooling<3>::UnpoolVolume)},
               });

}  // namespace
}  // namespace tenon::portable
