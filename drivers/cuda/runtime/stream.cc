#include "drivers/cuda/runtime/stream.h"

#include <algorithm>
#include <chrono>
#include <thread>

namespace tenon::cuda {
namespace {

bool Ended(cudaError_t result, const char* what) {
  if (result != cudaErrorNotReady) {
    Check(result, what);
    return true;
  }
  cudaGetLastError();
  return false;
}

void Report(const Coverage& coverage) {
  for (const auto& [failures, ticket] : coverage) failures->Report(ticket);
}

}  // namespace

Error ErrorOf(const volatile Fault& fault) {
  const char* label = fault.label;
  const int64_t found = fault.found, limit = fault.limit;
  if (fault.kind == Fault::kIndex) {
    return Error(TENON_BAD_INDEX, label, ": index ", found,
                 " is out of bounds for a dimension of size ", limit);
  }
  return Error(TENON_FAILED, label, ": a receive of ", limit, " bytes met a send of ", found,
               " bytes");
}

Reporter Failures::ReporterFor(uint64_t ticket, const char* label) {
  const std::lock_guard lock(mutex_);
  auto kept = labels_.find(label);
  if (kept == labels_.end()) kept = labels_.emplace(label).first;
  return {fault_, ticket, kept->c_str()};
}

void Failures::Post(uint64_t ticket, const Error& error) {
  const std::lock_guard lock(mutex_);
  posted_.emplace(ticket, error);
}

void Failures::Report(uint64_t ticket) {
  const std::lock_guard lock(mutex_);
  if (const uint64_t holder = fault_->ticket; holder != 0 && holder <= ticket) {
    posted_.emplace(holder, ErrorOf(*fault_));
    fault_->ticket = 0;
  }
  const auto end = posted_.upper_bound(ticket);
  if (end == posted_.begin()) return;
  const Error first = posted_.begin()->second;
  posted_.erase(posted_.begin(), end);
  throw Error(first);
}

EventHandle NewEvent(unsigned int flags) {
  cudaEvent_t event = nullptr;
  TENON_CUDA(cudaEventCreateWithFlags, &event, flags);
  return {event, cudaEventDestroy};
}

bool IsDone(cudaEvent_t event) { return Ended(cudaEventQuery(event), "cudaEventQuery"); }

}  // namespace tenon::cuda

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
    if (const std::lock_guard lock(mutex); tenon::cuda::IsDone(handle.get())) {
      tenon::cuda::Report(coverage);
      return true;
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

void TenonStream::QueueFallible(const std::function<void(uint64_t)>& queue) {
  const std::lock_guard lock(mutex);
  queue(++coverage[failures]);
}

void TenonStream::Follow(TenonEvent& event) {
  const std::lock_guard own_lock(mutex), event_lock(event.mutex);
  TENON_CUDA(cudaStreamWaitEvent, handle, event.handle.get(), cudaEventWaitDefault);
  for (const auto& [theirs, ticket] : event.coverage) {
    coverage[theirs] = std::max(coverage[theirs], ticket);
  }
}

bool TenonStream::Wait(int64_t timeout_ns) {
  if (const std::lock_guard lock(mutex);
      tenon::cuda::Ended(cudaStreamQuery(handle), "cudaStreamQuery")) {
    tenon::cuda::Report(coverage);
    return true;
  }
  if (timeout_ns == 0) return false;
  // Polling the stream itself would also wait for what other threads queue meanwhile.
  TenonEvent end{gpu, tenon::cuda::NewEvent()};
  end.Record(*this);
  return end.Wait(timeout_ns);
}
