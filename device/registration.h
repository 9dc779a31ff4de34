// Makes the device a torch device type: its name, guard, hooks and allocators.
//
// It is called "tenon", unless the program has given PrivateUse1 a name by then. A message gets
// that name by printing kTenon.
#ifndef TENON_DEVICE_REGISTRATION_H_
#define TENON_DEVICE_REGISTRATION_H_

#include <string>

namespace tenon {

// Call it once. With a `refusal`, or a driver that fails to load, the type has no devices.
void RegisterDevice(const std::string& driver_path, const std::string& refusal);

}  // namespace tenon

#endif  // TENON_DEVICE_REGISTRATION_H_
