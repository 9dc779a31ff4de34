// Values that a portable kernel finds to be wrong, such as an index out of range.
//
// The driver knows nothing of these. Each stream has a record in device memory, which a kernel
// fills in unless it holds a fault that has not been taken. A copy to the host is queued behind
// every kernel that may do so, and whoever has waited for the stream then looks at that copy.
#ifndef TENON_PORTABLE_RUNTIME_FAULTS_H_
#define TENON_PORTABLE_RUNTIME_FAULTS_H_

#include <tenon/driver.h>

#include <cstdint>
#include <string_view>

namespace tenon::portable {

// Call it when the stream's work up to `ticket` has ended. Returns core->fail of a fault in that
// work, once, and otherwise TENON_OK. It may be called in a process with no portable kernels.
TenonStatus TakeFault(TenonStream* stream, uint64_t ticket);

// What a kernel needs to report a fault: `Fault` in dialect.cl.
struct FaultSite {
  TenonMemory* record;
  int64_t ticket, taken, kind;
};
// In `message`, the first two "{}" stand for the numbers that the kernel reports.
FaultSite NewFaultSite(const TenonLaunch& launch, TenonStatus status, std::string_view message);
// Queue it behind the kernel.
void FetchFault(const TenonLaunch& launch);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_RUNTIME_FAULTS_H_
