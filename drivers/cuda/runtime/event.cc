#include <algorithm>
#include <chrono>
#include <thread>

#include "drivers/cuda/runtime/context.h"
#include "drivers/cuda/runtime/loading.h"
#include "drivers/cuda/runtime/runtime.h"
#include "drivers/cuda/runtime/stream.h"

void TenonEvent::Record(TenonStream& stream) {
  const std::lock_guard stream_lock(stream.mutex), own_lock(mutex);
  TENON_CUDA(cudaEventRecord, handle.get(), stream.handle);
  coverage = stream.coverage;
}

// CUDA has no timed wait, so this polls: at once for a short wait, and ever more seldom.
bool TenonEvent::Wait(int64_t timeout_ns) {
  using namespace std::chrono;
  const auto start = steady_clock::now();
  while (true) {
    if (const auto may_ask = tenon::cuda::LockForQuery(gpu)) {
      const std::lock_guard lock(mutex);
      if (tenon::cuda::IsDone(handle.get())) {
        coverage.Report();
        return true;
      }
    }
    const nanoseconds waited = steady_clock::now() - start;
    if (timeout_ns >= 0 && waited.count() >= timeout_ns) return false;
    if (waited < 2ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<nanoseconds>(waited / 128, 1ms));
    }
  }
}

namespace tenon::cuda {

EventHandle NewEvent(unsigned int flags) {
  cudaEvent_t event = nullptr;
  TENON_CUDA(cudaEventCreateWithFlags, &event, flags);
  return {event, cudaEventDestroy};
}

bool IsDone(cudaEvent_t event) { return Ended(cudaEventQuery(event), "cudaEventQuery"); }

void EventCreate(TenonContext* context, int32_t device, int32_t timed, TenonEvent** event) {
  const DeviceScope scope(context->DeviceAt(device).gpu);
  *event = new TenonEvent{context->DeviceAt(device).gpu,
                          NewEvent(timed != 0 ? cudaEventDefault : cudaEventDisableTiming)};
}

void EventDestroy(TenonContext*, TenonEvent* event) {
  const DeviceScope scope(event->gpu);
  delete event;
}

void EventRecord(TenonContext*, TenonEvent* event, TenonStream* stream) {
  const DeviceScope scope(stream->gpu);
  event->Record(*stream);
}

TenonStatus EventWait(TenonContext*, TenonEvent* event, int64_t timeout_ns) {
  const DeviceScope scope(event->gpu);
  return event->Wait(timeout_ns) ? TENON_OK : TENON_PENDING;
}

void EventElapsed(TenonContext*, TenonEvent* start, TenonEvent* end, double* milliseconds) {
  const DeviceScope scope(start->gpu);
  float elapsed = 0;
  TENON_CUDA(cudaEventElapsedTime, &elapsed, start->handle.get(), end->handle.get());
  *milliseconds = elapsed;
}

}  // namespace tenon::cuda
