// The driver's state, which its three tables share.
#ifndef TENON_DRIVERS_CUDA_RUNTIME_CONTEXT_H_
#define TENON_DRIVERS_CUDA_RUNTIME_CONTEXT_H_

#include <cuda_runtime_api.h>

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "drivers/cuda/runtime/stream.h"
#include "tenon/driver.h"
#include "tenon/ext/compile.h"

namespace tenon::cuda {

using drivers::Guard;

struct Blas;
struct Dnn;

// Nothing here makes a CUDA context, which costs much memory, until the device is used.
struct Device {
  int gpu;  // CUDA's number for it. With TENON_DEVICE_COUNT, several devices may share one.
  cudaDeviceProp properties;
  std::mutex mutex;
  std::set<int> peers_tried;
  std::string identity;                                           // Of its compiler, once asked.
  std::map<std::string, std::shared_ptr<TenonProgram>> programs;  // The driver's own, by source.
  std::shared_ptr<Blas> blas;
  std::shared_ptr<Dnn> dnn;
};

}  // namespace tenon::cuda

struct TenonContext {
  tenon::cuda::Device& DeviceAt(int32_t device);
  // A cleared fault that lasts until the driver stops. Some GPU must be current.
  tenon::cuda::Fault* NewFault();

  const TenonCore* core;
  std::deque<tenon::cuda::Device> devices;
  // Pinned memory needs a context, and this GPU's exists already.
  std::atomic<int> gpu_in_use = 0;

  std::mutex mutex;
  std::vector<tenon::cuda::Fault*> fault_pages;  // Kept to the end: freeing one waits for the GPU.
  size_t faults_taken = 0;
  std::set<std::string> warned_of;  // Libraries that have refused a call.
  std::map<TenonCommunicator*, std::shared_ptr<TenonCommunicator>> groups;
};

#endif  // TENON_DRIVERS_CUDA_RUNTIME_CONTEXT_H_
