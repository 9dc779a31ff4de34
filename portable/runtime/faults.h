// Values that a portable kernel finds to be wrong, such as an index out of range.
//
// The driver knows nothing of these. A call that may find one has a record in device memory to
// itself, so that no fault can hide another. A copy to the host is queued behind its kernels, and
// whoever has waited for that copy looks at it.
#ifndef TENON_PORTABLE_RUNTIME_FAULTS_H_
#define TENON_PORTABLE_RUNTIME_FAULTS_H_

#include <tenon/driver.h>

#include <cstdint>
#include <memory>
#include <string_view>

namespace tenon::portable {

// Call it when the stream's work up to `ticket` has ended. Returns core->fail of the first fault in
// that work, once, and otherwise TENON_OK. It may be called in a process with no portable kernels.
TenonStatus TakeFault(TenonStream* stream, uint64_t ticket);

// What a kernel needs to report a fault: `Fault` in dialect.cl.
struct FaultSite {
  TenonMemory* memory;
  int64_t offset, stamp, kind;
};

// The faults of one call.
class Faults {
 public:
  explicit Faults(const TenonLaunch& launch);
  ~Faults();

  // In `message`, the first two "{}" stand for the numbers that the kernel reports.
  FaultSite NewSite(TenonStatus status, std::string_view message);
  // Call it once all the kernels are queued. Without it, what they report is dropped.
  void Fetch();

  struct Claim;

 private:
  const TenonLaunch& launch_;
  std::unique_ptr<Claim> claim_;  // Null while there is no site.
};

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_RUNTIME_FAULTS_H_
