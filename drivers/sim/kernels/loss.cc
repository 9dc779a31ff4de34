// Negative log likelihood.
#include "drivers/sim/kernels/kernels.h"
#include "drivers/sim/kernels/support/indexing.h"

namespace tenon::sim {
namespace {

// Calls visit(row, class, weight) for each target that is not ignored.
void ForEachTarget(const View& target, const View& weight, int64_t ignored, int64_t classes,
                   const std::function<void(int64_t, int64_t, double)>& visit) {
  const std::vector<int64_t> targets = target.Read<int64_t>();
  const std::vector<double> weights = weight.Read();
  for (int64_t row = 0; row < std::ssize(targets); ++row) {
    if (targets[row] == ignored) continue;
    const int64_t chosen = CheckedIndex(targets[row], classes, false);
    visit(row, chosen, weight ? weights[chosen] : 1);
  }
}

}  // namespace

TenonStatus Loss(TenonContext* context, const TenonLaunch* launch, const TenonLoss* args) {
  Kernel kernel(context, launch);
  const View in = kernel.In(args->in);
  Require(in.shape.size() == 2, "A loss takes a matrix.");
  const int64_t rows = in.shape[0], classes = in.shape[1];
  const View out = kernel.Out(args->out, {rows}), row_weight = kernel.Out(args->row_weight, {rows});
  const View target = kernel.In(args->target, {rows}), weight = kernel.In(args->weight, {classes});
  return kernel.Run([=, ignored = args->ignore_index] {
    std::vector<double> losses(rows), weights(rows);
    ForEachTarget(target, weight, ignored, classes, [&](int64_t row, int64_t chosen, double scale) {
      losses[row] = -scale * in.Read<double>(row * classes + chosen, 1)[0];
      weights[row] = scale;
    });
    out.Write(losses);
    row_weight.Write(weights);
  });
}

TenonStatus LossBackward(TenonContext* context, const TenonLaunch* launch, const TenonLoss* args) {
  Kernel kernel(context, launch);
  const View grad_in = kernel.Out(args->grad_in);
  Require(grad_in.shape.size() == 2, "A loss takes a matrix.");
  const int64_t rows = grad_in.shape[0], classes = grad_in.shape[1];
  const View grad_out = kernel.In(args->grad_out, {rows});
  const View target = kernel.In(args->target, {rows}), weight = kernel.In(args->weight, {classes});
  return kernel.Run([=, ignored = args->ignore_index] {
    ForEachChunk(grad_in.count(), [&](int64_t begin, int64_t length) {
      grad_in.Write(std::vector<float>(length), begin);
    });
    const std::vector<double> grads = grad_out.Read();
    ForEachTarget(target, weight, ignored, classes, [&](int64_t row, int64_t chosen, double scale) {
      grad_in.Write(std::vector{-scale * grads[row]}, row * classes + chosen);
    });
  });
}

}  // namespace tenon::sim
