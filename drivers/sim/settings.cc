#include "drivers/sim/settings.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <optional>

#include "drivers/sim/error.h"

namespace tenon::sim {
namespace {

std::optional<int64_t> Parse(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() ? std::optional(value) : std::nullopt;
}

int64_t Integer(const char* name, int64_t fallback, int64_t low, int64_t high) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return fallback;
  const auto value = Parse(text);
  Require(value && low <= *value && *value <= high, name, "=", text, " is not an integer from ",
          low, " to ", high, ".");
  return *value;
}

void ReadFaults(Settings& settings) {
  const char* text = std::getenv("TENON_SIM_FAULT");
  std::istringstream list(text != nullptr ? text : "");
  for (std::string item; std::getline(list, item, ',');) {
    const size_t colon = item.find(':');
    const auto* kind = std::ranges::find(kFaultNames, item.substr(0, colon));
    const int64_t call = Parse(item.substr(colon + 1)).value_or(0);
    Require(kind != kFaultNames.end() && call > 0, "TENON_SIM_FAULT=", text,
            " is not KIND:N[,KIND:N], where KIND is allocation, copy, kernel or collective and N "
            "counts from 1.");
    settings.faults[kind - kFaultNames.begin()].insert(call);
  }
}

}  // namespace

Settings ReadSettings() {
  const int64_t ranks = Integer("LOCAL_WORLD_SIZE", 1, 1, 127);
  Settings settings = {
      .device_count =
          static_cast<int>(Integer("TENON_DEVICE_COUNT", std::max<int64_t>(ranks, 2), 1, 127)),
      .level = static_cast<int>(Integer("TENON_SIM_LEVEL", 3, 1, 3)),
      .unified = Integer("TENON_SIM_UNIFIED", 0, 0, 1) == 1,
      .seed = static_cast<uint64_t>(Integer("TENON_SIM_SEED", 0, 0, INT64_MAX)),
      .largest_delay = std::chrono::microseconds(Integer("TENON_SIM_DELAY_US", 100, 0, 60'000'000)),
      .slow_priority_delay =
          std::chrono::milliseconds(Integer("TENON_SIM_SLOW_PRIORITY_MS", 0, 0, 3'600'000)),
      .memory_bytes = static_cast<uint64_t>(Integer("TENON_SIM_MEMORY_MB", 16384, 1, 1 << 30))
                      << 20,
  };
  ReadFaults(settings);
  return settings;
}

}  // namespace tenon::sim
