// Keeps a forked child, such as a DataLoader's worker, from holding a copy of the caches.
//
// A child shares its parent's pages until the parent writes to them, and then owns the old ones. So
// it drops those of the free blocks as it starts. It keeps the blocks that are in use: any of them
// may be behind a CPU tensor or an array that it can still read.
#ifndef TENON_DEVICE_MEMORY_SUPPORT_FORKS_H_
#define TENON_DEVICE_MEMORY_SUPPORT_FORKS_H_

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <memory>

namespace tenon {

// Drops this process's whole pages in the range. Memory that it shares keeps its contents.
inline void DropPages(void* first, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  if (std::align(page, page, first, bytes) != nullptr) {
    madvise(first, bytes - bytes % page, MADV_DONTNEED);
  }
}

}  // namespace tenon

#endif  // TENON_DEVICE_MEMORY_SUPPORT_FORKS_H_
