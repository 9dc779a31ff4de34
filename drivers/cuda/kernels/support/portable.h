// The side work of a call, on the portable kernels that the core lends.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_PORTABLE_H_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_PORTABLE_H_

#include <deque>

#include "drivers/cuda/kernels/support/call.h"

namespace tenon::cuda {

// Gives tensors their form in the ABI, which lasts as long as this does.
class Descriptors {
 public:
  // Null for an absent tensor.
  const TenonTensor* operator()(const Tensor& tensor);

 private:
  struct Kept {
    Tensor tensor;
    TenonBuffer buffer;
    TenonTensor described;
  };
  std::deque<Kept> kept_;
};

// Throws if the kernel fails or declines. Sets arguments.size.
template <typename Arguments>
void RunPortable(Call& call,
                 TenonStatus (*TenonKernels::*entry)(TenonContext*, const TenonLaunch*,
                                                     const Arguments*),
                 Arguments arguments) {
  arguments.size = sizeof(Arguments);
  const TenonKernels* lent = call.core().portable_kernels();
  const TenonStatus status =
      lent != nullptr ? (lent->*entry)(nullptr, &call.launch(), &arguments) : TENON_DECLINED;
  if (status == TENON_DECLINED) throw Error(TENON_FAILED, "no portable kernel takes its side work");
  drivers::CheckCore(status);
}

// Between equal dtypes it keeps the bits.
void Copy(Call& call, const Tensor& out, const Tensor& in);
// For real dtypes. `out` has in's rank, with size 1 where it is summed.
void Sum(Call& call, const Tensor& out, const Tensor& in);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_PORTABLE_H_
