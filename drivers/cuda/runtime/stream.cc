#include "drivers/cuda/runtime/stream.h"

#include <utility>

#include "drivers/cuda/runtime/context.h"
#include "drivers/cuda/runtime/loading.h"
#include "drivers/cuda/runtime/runtime.h"

void TenonStream::QueueFallible(const std::function<void(uint64_t)>& queue) {
  const std::lock_guard lock(mutex);
  queue(coverage.Extend(failures));
}

void TenonStream::Follow(TenonEvent& event) {
  const std::lock_guard own_lock(mutex), event_lock(event.mutex);
  TENON_CUDA(cudaStreamWaitEvent, handle, event.handle.get(), cudaEventWaitDefault);
  coverage.Merge(event.coverage);
}

bool TenonStream::Wait(int64_t timeout_ns) {
  if (const auto may_ask = tenon::cuda::LockForQuery(gpu)) {
    const std::lock_guard lock(mutex);
    if (tenon::cuda::Ended(cudaStreamQuery(handle), "cudaStreamQuery")) {
      coverage.Report();
      return true;
    }
  }
  if (timeout_ns == 0) return false;
  // Polling the stream itself would also wait for what other threads queue meanwhile.
  TenonEvent end{gpu, tenon::cuda::NewEvent()};
  end.Record(*this);
  return end.Wait(timeout_ns);
}

namespace tenon::cuda {

bool Ended(cudaError_t result, const char* what) {
  if (result != cudaErrorNotReady) {
    Check(result, what);
    return true;
  }
  cudaGetLastError();
  return false;
}

void StreamCreate(TenonContext* context, int32_t device, int32_t priority, TenonStream** stream,
                  uintptr_t* native) {
  const DeviceScope scope(context->DeviceAt(device).gpu);
  auto failures = std::make_shared<Failures>(context->NewFault());
  cudaStream_t handle = nullptr;
  TENON_CUDA(cudaStreamCreateWithPriority, &handle, cudaStreamNonBlocking, priority);
  *stream = new TenonStream{context->DeviceAt(device).gpu, handle, std::move(failures)};
  *native = reinterpret_cast<uintptr_t>(handle);
  context->gpu_in_use = context->DeviceAt(device).gpu;
}

void StreamDestroy(TenonContext*, TenonStream* stream) {
  const std::unique_ptr<TenonStream> owned(stream);
  const DeviceScope scope(stream->gpu);
  TENON_CUDA(cudaStreamDestroy, stream->handle);
}

TenonStatus StreamWait(TenonContext*, TenonStream* stream, int64_t timeout_ns) {
  const DeviceScope scope(stream->gpu);
  return stream->Wait(timeout_ns) ? TENON_OK : TENON_PENDING;
}

void StreamWaitEvent(TenonContext*, TenonStream* stream, TenonEvent* event) {
  const DeviceScope scope(stream->gpu);
  stream->Follow(*event);
}

}  // namespace tenon::cuda
