// How work on a GPU fails after its call has returned.
//
// A CUDA stream cannot fail softly: a trap ruins the whole context, and an aborted collective just
// ends. So work that may fail takes a ticket from its stream, as common/late_failures.h describes,
// and its failure is posted beside the stream under that ticket. A kernel posts by writing a Fault.
#ifndef TENON_DRIVERS_CUDA_RUNTIME_FAULT_H_
#define TENON_DRIVERS_CUDA_RUNTIME_FAULT_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <string>

#include "drivers/common/late_failures.h"
#include "drivers/cuda/runtime/device.h"

namespace tenon::cuda {

// A value that a kernel found to be wrong. It lies in host memory that the GPU maps.
struct Fault {
  enum Kind : int64_t { kIndex, kMessageLength };

  // The host may look while a kernel still runs, so the ticket orders the other fields.
  __host__ __device__ uint64_t LoadTicket() const volatile {
#ifdef __CUDA_ARCH__
    return ticket;
#else
    return __atomic_load_n(&ticket, __ATOMIC_ACQUIRE);
#endif
  }

  __host__ __device__ void StoreTicket(uint64_t value) volatile {
#ifdef __CUDA_ARCH__
    __threadfence_system();
    ticket = value;
#else
    __atomic_store_n(&ticket, value, __ATOMIC_RELEASE);
#endif
  }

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
    if (fault->LoadTicket() != 0) return;
    fault->label = label;
    fault->kind = kind;
    fault->found = found;
    fault->limit = limit;
    fault->StoreTicket(ticket);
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
  void Post(uint64_t ticket, const Error& error) { log_.Post(ticket, error); }
  // As FailureLog::Report, after it has taken in a kernel's fault.
  void Report(uint64_t ticket);

 private:
  std::mutex mutex_;
  volatile Fault* const fault_;
  std::set<std::string, std::less<>> labels_;
  drivers::FailureLog log_;
};

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_RUNTIME_FAULT_H_
