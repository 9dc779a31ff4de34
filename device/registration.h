// Makes "tenon" a torch device type: its name, guard, hooks and allocators.
#ifndef TENON_DEVICE_REGISTRATION_H_
#define TENON_DEVICE_REGISTRATION_H_

#include <c10/core/Storage.h>

#include <string>

namespace tenon {

// Call it once. With a `refusal`, or a driver that fails to load, the type has no devices.
void RegisterDevice(const std::string& driver_path, const std::string& refusal);

// Moves a device storage to a block of `bytes`, keeping as much of its contents as fits.
void ResizeStorage(const c10::Storage& storage, size_t bytes);

}  // namespace tenon

#endif  // TENON_DEVICE_REGISTRATION_H_
