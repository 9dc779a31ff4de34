#ifndef TENON_DRIVERS_HOST_RUNTIME_MEMORY_LIMITS_H_
#define TENON_DRIVERS_HOST_RUNTIME_MEMORY_LIMITS_H_

#include <cstdint>
#include <string>
#include <vector>

namespace tenon::host {

// a - b, or 0 if that would be negative.
inline uint64_t SaturatingSub(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }

// What the machine, and every cgroup that holds this process, allows it.
class MemoryLimits {
 public:
  // `root` is the folder that holds proc/ and sys/.
  explicit MemoryLimits(const std::string& root = "");

  uint64_t total() const { return total_; }
  // What can still be touched, counting the file cache that the kernel would give up.
  uint64_t Available() const;

 private:
  struct Cgroup {
    uint64_t limit;
    std::string usage_file, statistics_file, statistics_prefix;
  };

  std::string meminfo_;
  uint64_t total_;
  std::vector<Cgroup> cgroups_;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_RUNTIME_MEMORY_LIMITS_H_
