// In place of cudnn.cc, where the build found no cuDNN.
#include <atomic>

#include "drivers/cuda/kernels/support/cudnn.h"

namespace tenon::cuda {
namespace {

bool Refuse(const Call& call) {
  static std::atomic<bool> warned = false;
  if (!warned.exchange(true)) {
    call.core().log(TENON_LOG_WARNING,
                    "The CUDA driver was built without cuDNN, so convolution and attention are "
                    "slow. Install cuDNN 9 and build the driver again.");
  }
  return false;
}

}  // namespace

bool ConvolveOnDnn(Call& call, const ConvolutionPass&) { return Refuse(call); }
bool AttendOnDnn(Call& call, const AttentionPass&) { return Refuse(call); }

}  // namespace tenon::cuda
