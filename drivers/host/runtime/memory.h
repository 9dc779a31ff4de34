// Device memory is anonymous mappings. Linux grants those without backing them and kills the
// process later, so the heap itself refuses what the machine or the cgroup could not hold.
#ifndef TENON_DRIVERS_HOST_RUNTIME_MEMORY_H_
#define TENON_DRIVERS_HOST_RUNTIME_MEMORY_H_

#include <cstdint>
#include <map>
#include <mutex>

#include "drivers/host/runtime/memory_limits.h"

namespace tenon::host {

// All devices share one heap, as they share the machine.
class Heap {
 public:
  void* Allocate(uint64_t bytes);
  void Release(void* address);
  uint64_t total() const { return limits_.total(); }
  uint64_t Free();

 private:
  // Handed out, but not yet counted by the kernel.
  uint64_t Untouched() const;

  const MemoryLimits limits_;
  std::mutex mutex_;
  std::map<void*, uint64_t> mappings_;
  uint64_t mapped_ = 0;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_RUNTIME_MEMORY_H_
