// Layer norm and RMS norm, a row at a time. ATen composes the latter of about twenty passes.
#include <algorithm>
#include <initializer_list>

#include "drivers/host/kernels/kernels.h"
#include "drivers/host/kernels/support/vector_math.h"
#include "drivers/host/kernels/support/workers.h"
#include "drivers/host/runtime/context.h"
#include "drivers/host/runtime/stream.h"

namespace tenon::host {
namespace {

constexpr int64_t kElementsPerTask = 1 << 15;
// Each task sums its own rows' share of the parameters' gradients, and those are added in order. So
// the result does not depend on the number of threads.
constexpr int64_t kMostTasks = 256;

bool IsDenseFloat32(const Matrices& m) { return m.dtype == TENON_FLOAT32 && m.column_stride == 1; }

struct Problem {
  Problem(const TenonCore* core, const TenonNorm& call)
      : core(core),
        call(call),
        rows(call.in->shape[0]),
        columns(call.in->shape[1]),
        rows_per_task(std::max(1 + kElementsPerTask / columns, 1 + rows / kMostTasks)),
        tasks((rows + rows_per_task - 1) / rows_per_task) {}

  // One row as dense float32: where it lies if it is that already, and otherwise in `buffer`.
  const float* Read(const Matrices& from, int64_t row, const Matrices& buffer) const {
    if (from.data == nullptr) return nullptr;
    if (IsDenseFloat32(from)) return Row(from, row);
    CopyMatrices(core, buffer, from.Block(row, 0, 1, columns));
    return Row(buffer);
  }
  template <typename Write>
  void WriteRow(const Matrices& to, int64_t row, const Matrices& buffer, Write write) const {
    if (to.data == nullptr) return write(nullptr);
    if (IsDenseFloat32(to)) return write(Row(to, row));
    write(Row(buffer));
    CopyMatrices(core, to.Block(row, 0, 1, columns), buffer);
  }

  const TenonCore* core;
  const TenonNorm& call;
  int64_t rows, columns, rows_per_task, tasks;
  Matrices partial_sums{};  // For each task, grad_weight and then grad_bias.
};

// The tasks of either direction.
class Worker {
 public:
  Worker(Workspace& space, const Problem& problem)
      : p_(problem),
        in_(space.Take(1, p_.columns)),
        out_(space.Take(1, p_.columns)),
        weight_(space.Take(1, p_.columns)),
        other_(space.Take(1, p_.columns)),
        means_(space.Take(1, p_.rows_per_task)),
        rstds_(space.Take(1, p_.rows_per_task)) {}

  void Run(int64_t task) {
    const int64_t first = task * p_.rows_per_task;
    const int64_t count = std::min(p_.rows_per_task, p_.rows - first);
    p_.call.grad_out == nullptr ? Forward(first, count) : Backward(task, first, count);
  }

 private:
  void Forward(int64_t first, int64_t count) {
    const TenonNorm& call = p_.call;
    const Matrices in = Matrices::Of(call.in), out = Matrices::Of(call.out);
    const float* weight = p_.Read(Matrices::Of(call.weight), 0, weight_);
    const float* bias = p_.Read(Matrices::Of(call.bias), 0, other_);
    for (int64_t i = 0; i < count; ++i) {
      p_.WriteRow(out, first + i, out_, [&](float* row) {
        const Moments moments =
            Simd().norm(row, p_.Read(in, first + i, in_), weight, bias, p_.columns,
                        call.mean != nullptr, static_cast<float>(call.epsilon));
        Row(means_)[i] = moments.mean;
        Row(rstds_)[i] = moments.rstd;
      });
    }
    for (const auto& [tensor, values] : {std::pair(call.mean, means_), {call.rstd, rstds_}}) {
      if (tensor == nullptr) continue;
      CopyMatrices(p_.core, Matrices::Of(tensor).Block(0, first, 1, count),
                   values.Block(0, 0, 1, count));
    }
  }

  void Backward(int64_t task, int64_t first, int64_t count) {
    const TenonNorm& call = p_.call;
    const Matrices in = Matrices::Of(call.in), grad_out = Matrices::Of(call.grad_out);
    const Matrices grad_in = Matrices::Of(call.grad_in);
    const float* weight = p_.Read(Matrices::Of(call.weight), 0, weight_);
    for (const auto& [tensor, values] : {std::pair(call.mean, means_), {call.rstd, rstds_}}) {
      if (tensor == nullptr) continue;
      CopyMatrices(p_.core, values.Block(0, 0, 1, count),
                   Matrices::Of(tensor).Block(0, first, 1, count));
    }
    float* sums = Row(p_.partial_sums, task);
    std::fill_n(sums, 2 * p_.columns, 0.0F);
    const bool centred = call.mean != nullptr;
    for (int64_t i = 0; i < count; ++i) {
      const float* grad = p_.Read(grad_out, first + i, other_);
      if (call.grad_bias != nullptr) Simd().add(sums + p_.columns, grad, p_.columns);
      p_.WriteRow(grad_in, first + i, out_, [&](float* row) {
        Simd().norm_backward(row, call.grad_weight != nullptr ? sums : nullptr, grad,
                             p_.Read(in, first + i, in_), weight, p_.columns, centred,
                             {centred ? Row(means_)[i] : 0, Row(rstds_)[i]});
      });
    }
  }

  const Problem& p_;
  Matrices in_, out_, weight_, other_, means_, rstds_;
};

bool Takes(std::initializer_list<const TenonTensor*> tensors, const TenonTensor& in) {
  return std::ranges::all_of(tensors, IsAbsentOrFloat) && in.shape[0] > 0 && in.shape[1] > 0;
}

}  // namespace

TenonStatus Norm(TenonContext* context, const TenonLaunch* launch, const TenonNorm* args) {
  const TenonCore* core = context->core;
  const TenonNorm& call = *args;
  if (!Takes({call.out, call.in, call.weight, call.bias, call.mean, call.rstd}, *call.in)) {
    return TENON_DECLINED;
  }
  launch->stream->Drain(core);
  TenonNorm forward = call;
  forward.grad_out = nullptr;
  const Problem problem(core, forward);
  RunWorkers<Worker>(core, launch, problem.tasks, problem);
  return TENON_OK;
}

TenonStatus NormBackward(TenonContext* context, const TenonLaunch* launch, const TenonNorm* args) {
  const TenonCore* core = context->core;
  const TenonNorm& call = *args;
  if (!Takes({call.in, call.weight, call.mean, call.rstd, call.grad_out, call.grad_in,
              call.grad_weight, call.grad_bias},
             *call.in)) {
    return TENON_DECLINED;
  }
  launch->stream->Drain(core);
  Problem problem(core, call);
  const int64_t columns = problem.columns;
  const Matrices sums = problem.partial_sums = ScratchLike(
      core, launch, Workspace().Take(problem.tasks, 2 * columns), TENON_FLOAT32, Spacing::kDense);
  RunWorkers<Worker>(core, launch, problem.tasks, problem);
  for (int64_t task = 1; task < problem.tasks; ++task) {
    Simd().add(Row(sums), Row(sums, task), 2 * columns);
  }
  if (call.grad_weight != nullptr) {
    CopyMatrices(core, Matrices::Of(call.grad_weight), sums.Block(0, 0, 1, columns));
  }
  if (call.grad_bias != nullptr) {
    CopyMatrices(core, Matrices::Of(call.grad_bias), sums.Block(0, columns, 1, columns));
  }
  return TENON_OK;
}

}  // namespace tenon::host
