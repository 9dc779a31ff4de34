#include "device/driver/current_device.h"

#include <c10/util/Exception.h>

#include "device/driver/loader.h"
#include "device/driver/visible_devices.h"

namespace tenon {
namespace {

thread_local c10::DeviceIndex current_device = 0;

}  // namespace

c10::DeviceIndex CurrentDevice() noexcept { return current_device; }
void SetCurrentDevice(c10::DeviceIndex device) { current_device = ResolveDevice(device); }

c10::DeviceIndex ResolveDevice(c10::DeviceIndex device) {
  if (device < 0) device = current_device;
  if (device >= DeviceCount()) [[unlikely]] {
    const Driver& driver = UseDriver();
    TORCH_CHECK(false, "There is no device ", kTenon, ":", int{device}, ". The ", driver.name,
                " driver has ", kTenon, ":0 to ", kTenon, ":", driver.devices.size() - 1,
                DescribeChoice(), ".");
  }
  return device;
}

}  // namespace tenon
