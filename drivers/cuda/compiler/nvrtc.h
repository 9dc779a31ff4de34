// NVIDIA's compiler of CUDA C++ at run time. It needs no GPU.
#ifndef TENON_DRIVERS_CUDA_COMPILER_NVRTC_H_
#define TENON_DRIVERS_CUDA_COMPILER_NVRTC_H_

#include <string>

namespace tenon::cuda {

class Nvrtc {
 public:
  // For GPUs of this compute capability, such as 90.
  explicit Nvrtc(int capability);

  // All that a binary depends on besides its source.
  std::string Identity() const;
  // Machine code, or PTX for a GPU that is newer than this NVRTC. Throws with the compiler's log.
  std::string Compile(const std::string& source) const;

 private:
  bool native_;
  std::string architecture_;
};

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COMPILER_NVRTC_H_
