// The driver's allocations, and the addresses by which torch knows them.
//
// torch does arithmetic on data pointers, and many runtimes have only handles. A segment with no
// address of its own gets a reserved range that faults when touched, and Locate turns any pointer
// into it back into a handle and an offset.
#ifndef TENON_DEVICE_MEMORY_SEGMENTS_H_
#define TENON_DEVICE_MEMORY_SEGMENTS_H_

#include <cstddef>

#include "device/driver/loader.h"

namespace tenon {

// Null if the device is out of memory, with the driver's reason left for TakeFailure.
char* AllocateSegment(c10::DeviceIndex device, size_t bytes);
void ReleaseSegment(char* base);

// How the driver knows the `bytes` at `pointer`, on a tenon device or the CPU. With no bytes, the
// pointer may be null.
TenonBuffer Locate(c10::Device device, const void* pointer, size_t bytes);
// The device whose memory holds `pointer`. Throws if none does.
c10::Device DeviceOfPointer(const void* pointer);

}  // namespace tenon

#endif  // TENON_DEVICE_MEMORY_SEGMENTS_H_
