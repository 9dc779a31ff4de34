#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/kernel.h"

namespace tenon::sim {

TenonStatus Matmul(TenonContext* context, const TenonLaunch* launch, const TenonMatmul* args) {
  Kernel kernel(context, launch);
  const View out = kernel.Out(args->out), bias = kernel.In(args->bias, out.shape);
  Require(out.shape.size() == 3 && args->a->rank == 3, "A matmul takes batches of matrices.");
  const int64_t batches = out.shape[0], m = out.shape[1], n = out.shape[2], k = args->a->shape[2];
  const View a = kernel.In(args->a, {batches, m, k}), b = kernel.In(args->b, {batches, k, n});
  return kernel.Run([=, alpha = args->alpha, beta = args->beta] {
    WithComputeType(a.dtype, [&]<typename T>(T) {
      for (int64_t batch = 0; batch < batches; ++batch) {
        const std::vector<T> right = b.Read<T>(batch * k * n, k * n);
        for (int64_t row = batch * m; row < (batch + 1) * m; ++row) {
          const std::vector<T> left = a.Read<T>(row * k, k);
          std::vector<T> sums(n);
          for (int64_t i = 0; i < k; ++i) AddScaled(sums.data(), left[i], &right[i * n], n);
          if (alpha != 1) {
            for (T& sum : sums) sum = Multiply(static_cast<T>(alpha), sum);
          }
          if (bias && beta != 0)
            AddScaled(sums.data(), static_cast<T>(beta), bias.Read<T>(row * n, n).data(), n);
          out.Write(sums, row * n);
        }
      }
    });
  });
}

}  // namespace tenon::sim
