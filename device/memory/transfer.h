// Byte copies through the driver. They are queued: the caller keeps host memory valid, and
// untouched, until the stream has passed them.
#ifndef TENON_DEVICE_MEMORY_TRANSFER_H_
#define TENON_DEVICE_MEMORY_TRANSFER_H_

#include <c10/util/ArrayRef.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>

#include "device/stream/stream.h"

namespace tenon {

// An address on the CPU or on a tenon device.
struct Place {
  c10::Device device;
  void* address;

  Place operator+(size_t bytes) const { return {device, static_cast<char*>(address) + bytes}; }
};

// Each place is on the CPU or on the stream's device, and not both on the CPU.
void CopyBytes(Place to, Place from, size_t bytes, Stream stream, const char* label = "copy");

// The same for the elements of a view that has one layout at both places. The gaps between its
// elements are not written: another stream may own them.
void CopyElements(Place to, Place from, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                  size_t item_size, Stream stream, const char* label = "copy");

// Both places are on tenon devices, perhaps the same. Ordered on the current stream of each.
void CopyBetweenDevices(Place to, Place from, size_t bytes, const char* label = "copy");

// Runs `queue`, which queues copies that touch host memory, and returns once they are done. None is
// left in flight when it throws.
void CopyAndWait(Stream stream, c10::function_ref<void()> queue);

}  // namespace tenon

#endif  // TENON_DEVICE_MEMORY_TRANSFER_H_
