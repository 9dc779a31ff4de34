// Cached host memory that the device can copy to and from while the host goes on.
#ifndef TENON_DEVICE_MEMORY_PINNED_MEMORY_H_
#define TENON_DEVICE_MEMORY_PINNED_MEMORY_H_

#include <c10/core/Allocator.h>

#include "device/stream/stream.h"

namespace tenon {

// Also registers it with torch, on the first call.
c10::Allocator* PinnedAllocator();
// Any pointer into a block counts.
bool IsPinned(const void* pointer);
// Keeps the block from reuse until `stream` has passed its free. False if it is not pinned.
bool RecordPinnedUse(const void* pointer, Stream stream);

}  // namespace tenon

#endif  // TENON_DEVICE_MEMORY_PINNED_MEMORY_H_
