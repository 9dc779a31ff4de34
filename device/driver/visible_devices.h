// TENON_VISIBLE_DEVICES: which of the driver's devices the process sees, and in what order.
//
// A device so has two numbers. A c10::DeviceIndex is always torch's. Whatever goes to the driver,
// as an argument or in one of the ABI's structs, has the driver's, which DriverIndex gives. No
// number comes back. Portable kernels stand where a driver's would, and know only the driver's.
#ifndef TENON_DEVICE_DRIVER_VISIBLE_DEVICES_H_
#define TENON_DEVICE_DRIVER_VISIBLE_DEVICES_H_

#include <c10/core/Device.h>
#include <tenon/driver.h>

#include <optional>
#include <string>
#include <vector>

namespace tenon {

// For a device that exists, once the choice is made.
int32_t DriverIndex(c10::DeviceIndex device) noexcept;
// By the driver's numbers, and with the hidden ones.
const std::vector<TenonDeviceInfo>& AllDevices() noexcept;

// The loader's side. These two throw if the variable leaves no device, which ends the choice.
void CheckVisibleDevices();
std::vector<TenonDeviceInfo> ChooseDevices();
void OfferDevices(std::vector<TenonDeviceInfo> devices);

// True from the driver's start until something depends on the choice. Scripts often set the
// variable after their imports, so it is read afresh until then.
bool ChoiceIsOpen() noexcept;
// How many devices the variable would leave now. It does not end the choice.
int CountVisibleDevices();
// What to add to a message about the devices: empty, or " with TENON_VISIBLE_DEVICES='...'".
std::string DescribeChoice();
// A warning, once for each value that the variable was given too late. Call it under the GIL.
std::optional<std::string> TakeLateChange();

}  // namespace tenon

#endif  // TENON_DEVICE_DRIVER_VISIBLE_DEVICES_H_
