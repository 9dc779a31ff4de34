// Each thread's current device. The core keeps it, since the ABI has no such notion.
#ifndef TENON_DEVICE_DRIVER_CURRENT_DEVICE_H_
#define TENON_DEVICE_DRIVER_CURRENT_DEVICE_H_

#include <c10/core/Device.h>

namespace tenon {

c10::DeviceIndex CurrentDevice() noexcept;
void SetCurrentDevice(c10::DeviceIndex device);
// The current device for a negative index. Throws for one that does not exist.
c10::DeviceIndex ResolveDevice(c10::DeviceIndex device);

}  // namespace tenon

#endif  // TENON_DEVICE_DRIVER_CURRENT_DEVICE_H_
