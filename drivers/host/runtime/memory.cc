#include "drivers/host/runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <vector>

#include "drivers/common/error.h"
#include "drivers/host/runtime/context.h"
#include "drivers/host/runtime/runtime.h"

namespace tenon::host {
namespace {

using drivers::Error;

constexpr uint64_t kMiB = 1 << 20;
constexpr uint64_t kHugePage = 2 * kMiB;

uint64_t PageSize() { return sysconf(_SC_PAGESIZE); }
uint64_t RoundUp(uint64_t value, uint64_t step) { return (value + step - 1) / step * step; }

}  // namespace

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
  return SaturatingSub(limits_.Available(), Untouched());
}

void* Heap::Allocate(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  const uint64_t available = limits_.Available();
  // Counting pages is slow, so do it only when it could change the answer.
  if (bytes > SaturatingSub(available, mapped_)) {
    const uint64_t free = SaturatingSub(available, Untouched());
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

void Allocate(TenonContext* context, int32_t device, uint64_t bytes, TenonMemory** memory,
              void** address) {
  context->CheckDevice(device);
  *address = context->heap.Allocate(bytes);
  *memory = static_cast<TenonMemory*>(*address);
}

void Release(TenonContext* context, int32_t, TenonMemory* memory) { context->heap.Release(memory); }

}  // namespace tenon::host
