// The steps of a kernel that is mostly matrix products, which may be the driver's own.
#ifndef TENON_PORTABLE_KERNELS_PRODUCTS_H_
#define TENON_PORTABLE_KERNELS_PRODUCTS_H_

#include <functional>

#include "portable/runtime/call.h"

namespace tenon::portable {

// The driver's matmul, with scratch memory that lasts only for that call.
using DriverMatmul = TenonStatus (*)(const TenonLaunch& launch, const TenonMatmul& args);

// With the driver's matmul, a step is queued at once, since a product cannot be planned. So the
// kernel may decline after it has written, and its results must overlap no input.
class Steps {
 public:
  explicit Steps(Call& call) : call_(call) {}
  Steps(Call& call, const TenonLaunch& launch, DriverMatmul matmul)
      : call_(call), launch_(launch), matmul_(matmul) {}

  bool uses_driver() const { return matmul_ != nullptr; }
  // For memory that several steps share. Launches go through Add.
  Call& call() const { return call_; }
  void Add(const std::function<void(Call&)>& plan) const;

  // Views have three batch dimensions. A factor must be dense, or have come through here.
  View Factor(const View& view) const;
  // out = alpha * a @ b + bias. With the driver's matmul, a bias must be `out`.
  void Product(const View& out, const View& a, const View& b, double alpha = 1,
               const View& bias = {}) const;

 private:
  Call& call_;
  TenonLaunch launch_{};
  DriverMatmul matmul_ = nullptr;
};

// As the table's attention or, with `grad_out`, its backward pass. Large products are `matmul`'s.
TenonStatus AttendWith(DriverMatmul matmul, const TenonLaunch& launch, const TenonAttention& args);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_KERNELS_PRODUCTS_H_
