#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "drivers/sim/runtime/context.h"
#include "drivers/sim/runtime/runtime.h"

namespace tenon::sim {
namespace {

// Fresh memory reads as NaN or -1. Past this much it is left alone, and costs nothing until used.
constexpr uint64_t kPoisonedBytes = 32 << 20;

void AdvisePages(void* data, int advice) {
  const size_t page = sysconf(_SC_PAGESIZE);
  size_t bytes = malloc_usable_size(data);
  if (std::align(page, page, data, bytes)) madvise(data, bytes - bytes % page, advice);
}

// Device memory comes from malloc, so that sanitizers see its bounds. But glibc keeps freed blocks
// in each thread's arena, where they would look like a leak. Their next user must survive a fork.
void FreeData(void* data) {
  AdvisePages(data, MADV_DONTNEED);
  AdvisePages(data, MADV_KEEPONFORK);
  std::free(data);
}

}  // namespace

void Allocate(TenonContext* context, int32_t device, uint64_t bytes, TenonMemory** memory,
              void** address) {
  context->CheckDevice(device);
  if (context->FaultDue(kAllocation)) throw Error(TENON_OUT_OF_MEMORY, "injected allocation fault");
  std::atomic<uint64_t>& used = context->used_bytes[device];
  uint64_t before = used;
  do {
    if (const uint64_t free = context->settings.memory_bytes - before; bytes > free) {
      throw Error(TENON_OUT_OF_MEMORY, bytes, " bytes were asked for, and ", free, " are free.");
    }
  } while (!used.compare_exchange_weak(before, before + bytes));
  void* data = nullptr;
  if (posix_memalign(&data, kAlignment, std::max<uint64_t>(bytes, 1)) != 0) {
    used -= bytes;
    throw Error(TENON_OUT_OF_MEMORY, "The host has no room to simulate ", bytes, " more bytes.");
  }
  // As with a real device, a forked child gets no copy of memory that the host cannot address.
  if (!context->settings.unified) AdvisePages(data, MADV_WIPEONFORK);
  std::memset(data, 0xff, std::min(bytes, kPoisonedBytes));
  *memory = context->memories.Add(std::make_shared<TenonMemory>(
      TenonMemory{device, bytes, {static_cast<std::byte*>(data), FreeData}}));
  *address = context->settings.unified ? data : nullptr;
}

void Release(TenonContext* context, int32_t device, TenonMemory* handle) {
  const auto memory = context->memories.Find(handle);
  Require(memory->device == device, "Memory of device ", memory->device, " was released on ",
          device, ".");
  // The handle table and this function are two owners. Any other is queued work.
  Require(memory.use_count() == 2, "Memory was released while queued work uses it.");
  context->memories.Remove(handle);
  context->used_bytes[device] -= memory->bytes;
}

}  // namespace tenon::sim
