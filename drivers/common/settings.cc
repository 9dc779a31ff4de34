#include "drivers/common/settings.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>

#include "drivers/common/error.h"

namespace tenon::drivers {
namespace {

// PyTorch keeps a device index in a signed byte.
constexpr int64_t kMostDevices = 127;

std::optional<int64_t> Parse(const char* text) {
  if (text == nullptr) return std::nullopt;
  const char* end = text + std::strlen(text);
  int64_t value = 0;
  const auto [stop, error] = std::from_chars(text, end, value);
  if (error != std::errc() || stop != end) return std::nullopt;
  return value;
}

// These devices are made up, so whichever a launcher names should exist. The core checks the list.
int64_t CountForVisibleDevices() {
  const char* list = std::getenv("TENON_VISIBLE_DEVICES");
  std::istringstream entries(list != nullptr ? list : "");
  int64_t count = 0;
  for (std::string entry; std::getline(entries, entry, ',');) {
    std::erase(entry, ' ');
    count = std::max(count, std::min(Parse(entry.c_str()).value_or(0), kMostDevices) + 1);
  }
  return count;
}

}  // namespace

std::optional<int64_t> IntegerSetting(const char* name, int64_t low, int64_t high) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return std::nullopt;
  const std::optional<int64_t> value = Parse(text);
  if (!value || *value < low || *value > high) {
    throw Error(TENON_INVALID, name, " must be a whole number from ", low, " to ", high,
                ", but it is \"", text, "\"");
  }
  return value;
}

int32_t DeviceCountSetting() {
  // LOCAL_WORLD_SIZE is the launcher's, so a strange value there is not ours to refuse.
  const int64_t ranks = Parse(std::getenv("LOCAL_WORLD_SIZE")).value_or(0);
  return IntegerSetting("TENON_DEVICE_COUNT", 1, kMostDevices)
      .value_or(std::clamp<int64_t>(std::max(ranks, CountForVisibleDevices()), 2, kMostDevices));
}

}  // namespace tenon::drivers
