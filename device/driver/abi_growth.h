// Keeps from a driver whatever the ABI has gained since the minor that it was built for. It would
// ignore a newer field, and give a wrong result with no error.
#ifndef TENON_DEVICE_DRIVER_ABI_GROWTH_H_
#define TENON_DEVICE_DRIVER_ABI_GROWTH_H_

#include <tenon/driver.h>

#include <cstddef>
#include <span>

namespace tenon {

// One field or enum value. Only its minor and name are given where the core sends it just to a
// driver that asks for it, as with a new function or a feature of a communicator.
struct Addition {
  int minor;
  const char* name;  // As the header has it: an enum value, or Struct.field.
  TenonDtype dtype = 0;
  // For a kernel's arguments: offsetof(TenonKernels, entry), and whether a call makes use of it.
  size_t kernel = 0;
  bool (*used_by)(const void* arguments) = nullptr;
};

// All that the ABI has gained since 1.0.
std::span<const Addition> Additions();

// Makes `kernels` decline each call that uses an addition newer than `minor`. Call it once.
void DeclineAdditions(TenonKernels& kernels, int minor);
bool MinorHasDtype(int minor, TenonDtype dtype);

}  // namespace tenon

#endif  // TENON_DEVICE_DRIVER_ABI_GROWTH_H_
