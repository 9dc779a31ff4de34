#include "drivers/cuda/collectives/message_length.h"
#include "drivers/cuda/kernels/support/grid.cuh"

namespace tenon::cuda {
namespace {

struct CompareLength {
  __device__ void operator()(int64_t) const {
    if (*sent == expected) return;
    for (const Reporter& reporter : reporters)
      reporter.Post(Fault::kMessageLength, *sent, expected);
  }

  const int64_t* sent;
  int64_t expected;
  Reporter reporters[2];
};

}  // namespace

void ExpectLength(Call& call, const Tensor& sent, int64_t expected, Fault* group) {
  call.Checked([&](const Reporter& reporter) {
    ForEach(call, 1,
            CompareLength{reinterpret_cast<const int64_t*>(sent.data),
                          expected,
                          {reporter, {group, 1, "an exchange"}}});
  });
}

}  // namespace tenon::cuda
