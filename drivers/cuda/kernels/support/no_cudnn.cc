// In place of cudnn.cc, where the build found no cuDNN.
#include "drivers/common/error.h"
#include "drivers/cuda/kernels/support/cudnn.h"

namespace tenon::cuda {

std::unique_ptr<DnnPlanner> OpenDnn(const std::string&) {
  throw drivers::Error(TENON_DECLINED,
                       "the CUDA driver was built without cuDNN. Install cuDNN 9 and build again");
}

}  // namespace tenon::cuda
