// A launch of the elementwise kernel, which casts and fills use too.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_MAPPING_H_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_MAPPING_H_

#include <array>

#include "drivers/cuda/kernels/support/call.h"

namespace tenon::cuda {

// An op beside the ABI's: the result is the first operand.
constexpr int kIdentity = 0;

struct Mapping {
  int op;
  TenonDtype compute;
  Tensor out;
  std::array<Tensor, 3> in;
  std::array<const TenonScalar*, 3> constants{};  // Where there is no tensor.
  const TenonScalar* alpha = nullptr;
};

void RunMapping(Call& call, const Mapping& mapping);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_MAPPING_H_
