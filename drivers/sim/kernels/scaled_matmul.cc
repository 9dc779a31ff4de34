#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {
namespace {

// An 8-bit matrix with its scales.
class Factor {
 public:
  Factor(Kernel& kernel, const TenonTensor* matrix, const Dims& shape, const TenonScales& scales)
      : matrix_(kernel.In(matrix, shape)),
        rows_(scales.block_rows),
        columns_(scales.block_columns) {
    Require(drivers::IsFloat8(matrix_.dtype) && scales.values->dtype == TENON_FLOAT32,
            "A scaled matmul takes 8-bit factors and float32 scales.");
    Require(1 <= rows_ && rows_ <= shape[0] && 1 <= columns_ && columns_ <= shape[1],
            "A block of scales does not fit its matrix.");
    scales_ = kernel.In(scales.values, {(shape[0] - 1) / rows_ + 1, (shape[1] - 1) / columns_ + 1});
  }

  std::vector<double> Read() const {
    std::vector<double> values = matrix_.Read();
    const std::vector<double> scales = scales_.Read();
    const int64_t width = matrix_.shape[1];
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] *= scales[i / width / rows_ * scales_.shape[1] + i % width / columns_];
    }
    return values;
  }

 private:
  View matrix_, scales_;
  int64_t rows_, columns_;
};

}  // namespace

TenonStatus ScaledMatmul(TenonContext* context, const TenonLaunch* launch,
                         const TenonScaledMatmul* args) {
  Kernel kernel(context, launch);
  const View out = kernel.Out(args->out);
  Require(out.rank() == 2 && args->a->rank == 2, "A scaled matmul takes matrices.");
  const int64_t m = out.shape[0], n = out.shape[1], k = args->a->shape[1];
  const View bias = kernel.In(args->bias, {n});
  kernel.TakeFloat8();
  const Factor a(kernel, args->a, {m, k}, *args->a_scales);
  const Factor b(kernel, args->b, {k, n}, *args->b_scales);
  return kernel.Run([=] {
    const std::vector<double> left = a.Read(), right = b.Read();
    for (int64_t row = 0; row < m; ++row) {
      std::vector<double> sums = bias ? bias.Read() : std::vector<double>(n);
      for (int64_t i = 0; i < k; ++i) AddScaled(sums.data(), left[row * k + i], &right[i * n], n);
      out.Write(sums, row * n);
    }
  });
}

}  // namespace tenon::sim
