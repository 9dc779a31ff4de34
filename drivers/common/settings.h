// Environment variables that drivers read. A malformed one throws an Error that names its value.
#ifndef TENON_DRIVERS_COMMON_SETTINGS_H_
#define TENON_DRIVERS_COMMON_SETTINGS_H_

#include <cstdint>
#include <optional>

namespace tenon::drivers {

// The variable's value, from `low` to `high`. Nothing if it is unset or empty.
std::optional<int64_t> IntegerSetting(const char* name, int64_t low, int64_t high);

// TENON_DEVICE_COUNT. By default one device for each local rank, and at least 2.
int32_t DeviceCountSetting();

}  // namespace tenon::drivers

#endif  // TENON_DRIVERS_COMMON_SETTINGS_H_
