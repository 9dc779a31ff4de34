#include "drivers/host/runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <optional>

#include "drivers/common/error.h"

namespace tenon::host {
namespace {

using drivers::Error;

constexpr uint64_t kMiB = 1 << 20;
constexpr uint64_t kHugePage = 2 * kMiB;

uint64_t PageSize() { return sysconf(_SC_PAGESIZE); }
uint64_t RoundUp(uint64_t value, uint64_t step) { return (value + step - 1) / step * step; }
uint64_t Surplus(uint64_t a, uint64_t b) { return a > b ? a - b : 0; }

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
  const uint64_t machine = kib ? *kib * 1024 : sysconf(_SC_PHYS_PAGES) * PageSize();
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
      used = Surplus(
          used, ReadNumber(cgroup.statistics_file, cgroup.statistics_prefix + cache).value_or(0));
    }
    available = std::min(available, Surplus(cgroup.limit, used));
  }
  return available;
}

uint64_t Heap::Untouched() const {
  const uint64_t page = PageSize();
  uint64_t untouched = 0;
  std::vector<unsigned char> resident;
  for (const auto& [address, length] : mappings_) {
    resident.assign(length / page, 0);
    mincore(address, length, resident.data());
    untouched += page * std::ranges::count_if(resident, [](int state) { return !(state & 1); });
  }
  return untouched;
}

uint64_t Heap::Free() {
  const std::lock_guard lock(mutex_);
  return Surplus(limits_.Available(), Untouched());
}

void* Heap::Allocate(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  const uint64_t available = limits_.Available();
  // Counting pages is slow, so do it only when it could change the answer.
  if (bytes > Surplus(available, mapped_)) {
    const uint64_t free = Surplus(available, Untouched());
    if (bytes > free) {
      throw Error(TENON_OUT_OF_MEMORY, bytes / kMiB, " MiB were asked for, and the machine has ",
                  free / kMiB, " MiB free of the ", total() / kMiB, " MiB that it allows");
    }
  }
  const uint64_t length = RoundUp(std::max<uint64_t>(bytes, 1), PageSize());
  const uint64_t slack = length >= kHugePage ? kHugePage : 0;
  void* mapping =
      mmap(nullptr, length + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    throw Error(TENON_OUT_OF_MEMORY, "cannot map ", bytes / kMiB, " MiB: ", std::strerror(errno));
  }
  char* address = static_cast<char*>(mapping);
  if (slack != 0) {
    const uint64_t head = -reinterpret_cast<uintptr_t>(address) % kHugePage;
    if (head != 0) munmap(address, head);
    address += head;
    munmap(address + length, slack - head);
    madvise(address, length, MADV_HUGEPAGE);
  }
  mappings_.emplace(address, length);
  mapped_ += length;
  return address;
}

void Heap::Release(void* address) {
  const std::lock_guard lock(mutex_);
  const auto mapping = mappings_.extract(address);
  if (!mapping) throw Error(TENON_INVALID, "released memory that is not allocated: ", address);
  munmap(address, mapping.mapped());
  mapped_ -= mapping.mapped();
}

}  // namespace tenon::host
