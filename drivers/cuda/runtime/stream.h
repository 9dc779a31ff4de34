// Streams, events, and the failures that work meets after its call has returned.
//
// A CUDA stream cannot fail softly: a trap ruins the whole context, and an aborted collective just
// ends. So work that may fail takes a ticket from its stream, and its failure is posted beside the
// stream under that ticket. Streams and events know the last ticket that they cover on each stream,
// and a wait that ends reports what was posted up to there.
#ifndef TENON_DRIVERS_CUDA_RUNTIME_STREAM_H_
#define TENON_DRIVERS_CUDA_RUNTIME_STREAM_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "drivers/cuda/runtime/device.h"

namespace tenon::cuda {

// A value that a kernel found to be wrong. It lies in host memory that the GPU maps.
struct Fault {
  enum Kind : int64_t { kIndex, kMessageLength };

  uint64_t ticket;  // 0: none. Until it is reported, later work leaves the fault alone.
  const char* label;
  Kind kind;
  int64_t found, limit;
};

// What a posted fault has to say.
Error ErrorOf(const volatile Fault& fault);

// What a kernel needs to post a fault.
struct Reporter {
  // Threads that race here differ only in `found`, and any one of theirs will do.
  __device__ void Post(Fault::Kind kind, int64_t found, int64_t limit) const {
    const uint64_t holder = fault->ticket;
    if (holder != 0) return;
    fault->label = label;
    fault->kind = kind;
    fault->found = found;
    fault->limit = limit;
#ifdef __CUDA_ARCH__
    __threadfence_system();  // The host may look while the kernel still runs.
#endif
    fault->ticket = ticket;
  }

  volatile Fault* fault;
  uint64_t ticket;
  const char* label;
};

// One stream's unreported failures. Events and communicators may hold it after the stream is gone.
class Failures {
 public:
  explicit Failures(Fault* fault) : fault_(fault) {}

  Reporter ReporterFor(uint64_t ticket, const char* label);
  void Post(uint64_t ticket, const Error& error);
  // Throws the first failure up to `ticket`, whose work has ended, and forgets the others up to it.
  void Report(uint64_t ticket);

 private:
  std::mutex mutex_;
  volatile Fault* const fault_;
  std::set<std::string, std::less<>> labels_;
  std::map<uint64_t, Error> posted_;
};

using Coverage = std::map<std::shared_ptr<Failures>, uint64_t>;

// An event of the current device.
using EventHandle = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;
EventHandle NewEvent(unsigned int flags = cudaEventDisableTiming);
bool IsDone(cudaEvent_t event);

}  // namespace tenon::cuda

struct TenonEvent {
  void Record(TenonStream& stream);
  // False if the time ran out. A negative timeout is none.
  bool Wait(int64_t timeout_ns);

  const int gpu;
  const tenon::cuda::EventHandle handle;
  std::mutex mutex;  // Taken after a stream's.
  tenon::cuda::Coverage coverage;
};

struct TenonStream {
  // Calls queue(ticket) to queue work that may fail late. Tickets follow the stream's order.
  void QueueFallible(const std::function<void(uint64_t)>& queue);
  void Follow(TenonEvent& event);
  bool Wait(int64_t timeout_ns);

  const int gpu;
  cudaStream_t handle;
  const std::shared_ptr<tenon::cuda::Failures> failures;
  std::mutex mutex;
  tenon::cuda::Coverage coverage;
};

#endif  // TENON_DRIVERS_CUDA_RUNTIME_STREAM_H_
