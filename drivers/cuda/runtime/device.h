// The CUDA runtime's return codes and its current device.
#ifndef TENON_DRIVERS_CUDA_RUNTIME_DEVICE_H_
#define TENON_DRIVERS_CUDA_RUNTIME_DEVICE_H_

#include <cuda_runtime_api.h>

#include "drivers/common/error.h"

namespace tenon::cuda {

using drivers::Error;

// Throws an Error that names `what`, unless `result` is a success.
void Check(cudaError_t result, const char* what);
#define TENON_CUDA(function, ...) ::tenon::cuda::Check(function(__VA_ARGS__), #function)

// Makes a GPU current on this thread, and afterwards the one that other CUDA code had chosen.
class DeviceScope {
 public:
  explicit DeviceScope(int gpu);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int previous_ = -1;
};

// The number of GPUs, or an Error that says why there is none to use and what to do about it.
int CountGpus();

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_RUNTIME_DEVICE_H_
