#include "drivers/host/runtime/memory_limits.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>

namespace tenon::host {
namespace {

// The number after `key` on the first line that starts with it.
std::optional<uint64_t> ReadNumber(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(key)) continue;
    char* end = nullptr;
    const uint64_t value = std::strtoull(line.c_str() + key.size(), &end, 10);
    if (end != line.c_str() + key.size()) return value;
  }
  return std::nullopt;
}

}  // namespace

MemoryLimits::MemoryLimits(const std::string& root) : meminfo_(root + "/proc/meminfo") {
  const std::optional<uint64_t> kib = ReadNumber(meminfo_, "MemTotal:");
  const uint64_t machine = kib ? *kib * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  total_ = machine;
  std::ifstream memberships(root + "/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    const std::string mount = root + (unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory");
    // Every ancestor's limit applies, and a container may see its own cgroup as the root.
    std::string path = line.substr(line.find(':', line.find(':') + 1) + 1);
    for (;; path.resize(path.rfind('/'))) {
      const std::string files = mount + path + "/memory.";
      const auto limit = ReadNumber(files + (unified ? "max" : "limit_in_bytes"));
      if (limit && *limit < machine) {
        total_ = std::min(total_, *limit);
        cgroups_.push_back({*limit, files + (unified ? "current" : "usage_in_bytes"),
                            files + "stat", unified ? "" : "total_"});
      }
      if (path.size() <= 1 || path[0] != '/') break;
    }
  }
}

uint64_t MemoryLimits::Available() const {
  uint64_t available = ReadNumber(meminfo_, "MemAvailable:").value_or(total_ / 1024) * 1024;
  for (const Cgroup& cgroup : cgroups_) {
    uint64_t used = ReadNumber(cgroup.usage_file).value_or(0);
    for (const char* cache : {"inactive_file ", "active_file "}) {
      used = SaturatingSub(
          used, ReadNumber(cgroup.statistics_file, cgroup.statistics_prefix + cache).value_or(0));
    }
    available = std::min(available, SaturatingSub(cgroup.limit, used));
  }
  return available;
}

}  // namespace tenon::host
