// The one driver that the process has loaded.
//
// Loading never throws: a process with no usable driver has no devices, and its first use of one
// says why. Nothing here is ever destroyed, since tensors and autograd's threads outlive main().
#ifndef TENON_DEVICE_DRIVER_LOADER_H_
#define TENON_DEVICE_DRIVER_LOADER_H_

#include <c10/core/Device.h>
#include <tenon/driver.h>

#include <string>
#include <vector>

namespace tenon {

inline constexpr c10::DeviceType kTenon = c10::DeviceType::PrivateUse1;
inline constexpr int kMaxDevices = 127;

struct Driver {
  std::string name, version, path;
  int abi_minor = 0;
  uint64_t flags = 0;
  const TenonExtension* const* extensions = nullptr;  // For FindExtension.
  // Full-size copies of the driver's tables. What it lacks is null.
  TenonRuntime runtime{};
  TenonKernels kernels{};
  TenonCollectives collectives{};
  bool host_addressable = false;  // True of every device.
  // Empty until the driver has started.
  TenonContext* context = nullptr;
  std::vector<TenonDeviceInfo> devices;
};

// Loads the driver at `path`, and starts it unless it asks to start late. Call this or RefuseDriver
// once, before all else.
void LoadDriver(const std::string& path, const TenonCore* core);
void RefuseDriver(const std::string& reason);

// For work on a device. Throws if there is no driver, or in a child forked after such work.
const Driver& UseDriver();
// For questions about the devices, so it starts the driver. Null if there is none, or that fails.
const Driver* FindDriver() noexcept;
// For questions about the driver's tables, which need no start. Null if none was loaded.
const Driver* LoadedDriver() noexcept;
// True while a driver that starts late has not been needed.
bool AwaitsStart() noexcept;
const std::string& WhyNoDriver() noexcept;
// In such a child the driver's threads are gone and any lock may be held, so frees do nothing.
bool InBadFork() noexcept;

c10::DeviceIndex DeviceCount() noexcept;

}  // namespace tenon

#endif  // TENON_DEVICE_DRIVER_LOADER_H_
