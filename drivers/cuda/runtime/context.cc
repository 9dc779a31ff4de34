#include "drivers/cuda/runtime/context.h"

#include <cstring>

using tenon::cuda::Fault;

tenon::cuda::Device& TenonContext::DeviceAt(int32_t device) {
  if (device < 0 || device >= std::ssize(devices)) {
    throw tenon::cuda::Error(TENON_INVALID, "there is no device ", device);
  }
  return devices[device];
}

// With unified addressing, every GPU reaches portable mapped memory at its host address.
Fault* TenonContext::NewFault() {
  constexpr size_t kPerPage = 256;
  const std::lock_guard lock(mutex);
  if (faults_taken % kPerPage == 0) {
    void* page = nullptr;
    TENON_CUDA(cudaHostAlloc, &page, kPerPage * sizeof(Fault),
               cudaHostAllocPortable | cudaHostAllocMapped);
    std::memset(page, 0, kPerPage * sizeof(Fault));
    fault_pages.push_back(static_cast<Fault*>(page));
  }
  return fault_pages.back() + faults_taken++ % kPerPage;
}
