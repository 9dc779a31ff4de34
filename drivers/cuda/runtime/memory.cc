#include <algorithm>

#include "drivers/cuda/runtime/context.h"
#include "drivers/cuda/runtime/runtime.h"

namespace tenon::cuda {

void Allocate(TenonContext* context, int32_t device, uint64_t bytes, TenonMemory** memory,
              void** address) {
  if (const uint64_t total = context->DeviceAt(device).properties.totalGlobalMem; bytes > total) {
    throw Error(TENON_OUT_OF_MEMORY, bytes, " bytes are more than the GPU's ", total);
  }
  const DeviceScope scope(context->DeviceAt(device).gpu);
  TENON_CUDA(cudaMalloc, address, std::max<uint64_t>(bytes, 1));  // No handle may be null.
  *memory = static_cast<TenonMemory*>(*address);
  context->gpu_in_use = context->DeviceAt(device).gpu;
}

void Release(TenonContext* context, int32_t device, TenonMemory* memory) {
  const DeviceScope scope(context->DeviceAt(device).gpu);
  TENON_CUDA(cudaFree, memory);
}

void AllocatePinned(TenonContext* context, uint64_t bytes, void** address) {
  const DeviceScope scope(context->gpu_in_use);
  TENON_CUDA(cudaHostAlloc, address, std::max<uint64_t>(bytes, 1), cudaHostAllocPortable);
}

void ReleasePinned(TenonContext* context, void* address) {
  const DeviceScope scope(context->gpu_in_use);
  TENON_CUDA(cudaFreeHost, address);
}

}  // namespace tenon::cuda
