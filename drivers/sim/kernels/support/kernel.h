// One launch of a kernel: it checks the tensors, and queues the work.
#ifndef TENON_DRIVERS_SIM_KERNELS_SUPPORT_KERNEL_H_
#define TENON_DRIVERS_SIM_KERNELS_SUPPORT_KERNEL_H_

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "drivers/sim/kernels/support/view.h"
#include "drivers/sim/runtime/job.h"

namespace tenon::sim {

class Kernel : public Job {
 public:
  Kernel(TenonContext* context, const TenonLaunch* launch);

  // Until this is called, an 8-bit float is an error.
  void TakeFloat8() { takes_float8_ = minor_ >= 1; }

  // A null tensor gives a View that is false. With a shape, the tensor must have it.
  View In(const TenonTensor* tensor);
  View In(const TenonTensor* tensor, const Dims& shape);
  View Out(const TenonTensor* tensor);
  View Out(const TenonTensor* tensor, const Dims& shape);
  // The scalar, repeated to fill `shape`.
  View Constant(const TenonScalar* scalar, const Dims& shape);
  View Operand(const TenonOperand* operand, const Dims& shape);

  TenonStatus Run(std::function<void()> body);

 private:
  int64_t minor_;
  bool takes_float8_ = false;
  std::vector<std::shared_ptr<TenonScalar>> constants_;
};

// Calls body(begin, length) on chunks of a tensor, so that a huge one needs no huge copy.
inline void ForEachChunk(int64_t count, const std::function<void(int64_t, int64_t)>& body) {
  constexpr int64_t kChunk = 4096;
  for (int64_t begin = 0; begin < count; begin += kChunk) {
    body(begin, std::min(kChunk, count - begin));
  }
}

// Calls body(begin, length) for each row along the last dimension.
inline void ForEachRow(const View& view, const std::function<void(int64_t, int64_t)>& body) {
  for (int64_t begin = 0; begin < view.count(); begin += view.shape.back()) {
    body(begin, view.shape.back());
  }
}

// The view itself, which must be absent or have one element.
View OneElement(const View& view);

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_KERNELS_SUPPORT_KERNEL_H_
