#include "device/driver/visible_devices.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <numeric>
#include <sstream>
#include <utility>

#include "device/driver/text.h"

namespace tenon {
namespace {

constexpr char kVariable[] = "TENON_VISIBLE_DEVICES";

using Value = std::optional<std::string>;

// Never destroyed, as the driver is not.
auto& offered = *new std::vector<TenonDeviceInfo>;
auto& driver_indices = *new std::vector<int32_t>;
Value& chosen_value = *new Value;
std::atomic<bool> chosen{false};

Value Read() {
  const char* text = std::getenv(kVariable);
  return text != nullptr ? Value(text) : std::nullopt;
}

std::string Quoted(const std::string& text) { return "'" + EscapedUtf8(text) + "'"; }
std::string Setting(const std::string& value) { return c10::str(kVariable, "=", Quoted(value)); }

std::string Trimmed(const std::string& text) {
  const size_t first = text.find_first_not_of(' ');
  return first == std::string::npos ? ""
                                    : text.substr(first, text.find_last_not_of(' ') + 1 - first);
}

// CUDA drops a bad entry and all that follow it. A job would then run on fewer devices unnoticed.
std::vector<int32_t> Parse(const std::string& value) {
  TORCH_CHECK(!Trimmed(value).empty() && Trimmed(value) != "-1", Setting(value),
              " hides every device");
  std::vector<int32_t> indices;
  std::istringstream entries(value + ",");
  for (std::string entry; std::getline(entries, entry, ',');) {
    entry = Trimmed(entry);
    int32_t index = -1;
    const auto [stop, error] = std::from_chars(entry.data(), entry.data() + entry.size(), index);
    TORCH_CHECK(error == std::errc() && stop == entry.data() + entry.size() && index >= 0,
                Setting(value), " has the entry ", Quoted(entry),
                ", which is not a device's number. Give numbers with commas between, as in 2,0");
    TORCH_CHECK(std::ranges::count(indices, index) == 0, Setting(value), " names device ", index,
                " twice");
    indices.push_back(index);
  }
  return indices;
}

std::vector<int32_t> Select(const Value& value) {
  if (!value) {
    std::vector<int32_t> all(offered.size());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  std::vector<int32_t> indices = Parse(*value);
  const size_t last = std::ranges::max(indices);
  TORCH_CHECK(last < offered.size(), Setting(*value), " names device ", last,
              ", but the driver's devices are 0 to ", offered.size() - 1);
  return indices;
}

void EndChoice(Value value) {
  chosen_value = std::move(value);
  chosen = true;
}

}  // namespace

int32_t DriverIndex(c10::DeviceIndex device) noexcept {
  return static_cast<size_t>(device) < driver_indices.size() ? driver_indices[device]
                                                             : TENON_HOST_DEVICE;
}

const std::vector<TenonDeviceInfo>& AllDevices() noexcept { return offered; }

void OfferDevices(std::vector<TenonDeviceInfo> devices) { offered = std::move(devices); }

void CheckVisibleDevices() {
  const Value value = Read();
  if (!value) return;
  try {
    offered.empty() ? Parse(*value) : Select(value);
  } catch (const c10::Error&) {
    EndChoice(value);
    throw;
  }
}

std::vector<TenonDeviceInfo> ChooseDevices() {
  EndChoice(Read());
  driver_indices = Select(chosen_value);
  std::vector<TenonDeviceInfo> devices;
  devices.reserve(driver_indices.size());
  for (const int32_t index : driver_indices) devices.push_back(offered[index]);
  return devices;
}

bool ChoiceIsOpen() noexcept { return !chosen && !offered.empty(); }

int CountVisibleDevices() {
  try {
    return static_cast<int>(Select(Read()).size());
  } catch (const c10::Error&) {
    return 0;
  }
}

std::string DescribeChoice() {
  return chosen && chosen_value ? " with " + Setting(*chosen_value) : "";
}

std::optional<std::string> TakeLateChange() {
  if (!chosen) return {};
  static Value& reported = *new Value(chosen_value);
  const Value now = Read();
  if (now == chosen_value || std::exchange(reported, now) == now) return {};
  return c10::str(kVariable, " was ", now ? "set to " + Quoted(*now) : "unset",
                  " too late for this process, which chose its devices while it was ",
                  chosen_value ? Quoted(*chosen_value) : "unset",
                  ". Only new programs will see the change. Make it before importing torch.");
}

}  // namespace tenon
