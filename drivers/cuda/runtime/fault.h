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

// Declares types for the host, and keeps their text as `name`, for a kernel's source.
#define TENON_ALSO_FOR_THE_GPU(name, ...) \
  __VA_ARGS__ inline constexpr char name[] = #__VA_ARGS__;  // NOLINT(bugprone-macro-parentheses)

// clang-format off
TENON_ALSO_FOR_THE_GPU(kFaultTypes,
  // A value that a kernel found to be wrong. It lies in host memory that the GPU maps.
  struct Fault {
    enum Kind : long { kIndex, kMessageLength };

    // 0: none. It is written last, since the host may look while a kernel still runs. Until it is
    // reported, later work leaves the fault alone.
    unsigned long ticket;
    const char* label;
    Kind kind;
    long found, limit;
  };

  // What a kernel needs to post a fault.
  struct Reporter {
    volatile Fault* fault;
    unsigned long ticket;
    const char* label;
  };
)
// clang-format on

// For a kernel: those two types, and `post(reporter, kind, found, limit)`.
std::string FaultSource();

inline uint64_t TicketOf(const volatile Fault& fault) {
  return __atomic_load_n(&fault.ticket, __ATOMIC_ACQUIRE);
}

// What a posted fault has to say.
Error ErrorOf(const volatile Fault& fault);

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
