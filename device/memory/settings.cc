#include "device/memory/settings.h"

#include <c10/core/AllocatorConfig.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <set>
#include <string_view>
#include <vector>

#include "device/driver/text.h"

namespace tenon {
namespace {

using c10::CachingAllocator::AcceleratorAllocatorConfig;
using c10::CachingAllocator::ConfigTokenizer;

// torch reads only the first of these that is set.
std::vector<const char*> VariablesSet() {
  std::vector<const char*> names = {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF",
                                    "PYTORCH_ALLOC_CONF"};
  std::erase_if(names, [](const char* name) { return std::getenv(name) == nullptr; });
  return names;
}

struct Reading {
  MemorySettings settings;
  std::set<std::string> unused_keys;
  std::string fault;
};

// A template, since older versions of torch lack some of the keys.
template <typename Config = AcceleratorAllocatorConfig>
Reading Parse() {
  const ConfigTokenizer tokens(Config::last_allocator_settings());
  Reading reading;
  MemorySettings& settings = reading.settings;
  std::set<std::string>& unused = reading.unused_keys;
  for (size_t key = 0; key < tokens.size(); key = tokens.skipKey(key) + 2) {
    // torch skips these marks unseen, and would take `a:1;b:2` for a list that lacks b.
    const size_t end = tokens.skipKey(key) + 1;
    TORCH_CHECK(tokens[key + 1] == ":" && (end == tokens.size() || tokens[end] == ","));
    if (tokens[key] != "per_process_memory_fraction") {
      unused.insert(tokens[key]);
      continue;
    }
    // Only CUDA's own parser knows this one.
    settings.memory_fraction = tokens.toDouble(key + 2);
    TORCH_CHECK_VALUE(settings.memory_fraction >= 0 && settings.memory_fraction <= 1,
                      "per_process_memory_fraction must be between 0 and 1");
  }
  settings.max_split = Config::max_split_size();
  if (unused.erase("max_split_size_mb") != 0) unused.erase("max_non_split_rounding_mb");
  settings.max_non_split_rounding = Config::max_non_split_rounding_size();
  settings.rounds_up = unused.erase("roundup_power2_divisions") != 0;
  settings.collection_threshold = Config::garbage_collection_threshold();
  unused.erase("garbage_collection_threshold");
  if constexpr (requires { Config::large_segment_size(); }) {
    settings.shared_segment = Config::large_segment_size();
    unused.erase("large_segment_size_mb");
  }
  if constexpr (requires { Config::pinned_max_cached_size(); }) {
    settings.largest_cached_pinned = Config::pinned_max_cached_size();
    settings.largest_rounded_pinned =
        std::min(Config::pinned_max_round_threshold(), settings.largest_cached_pinned);
    unused.erase("pinned_max_cached_size_mb");
    unused.erase("pinned_max_round_threshold_mb");
  }
  return reading;
}

Reading Read() {
  // torch's other errors here are failed assertions and "stoull".
  std::string fault =
      "it must be a list of KEY:VALUE, as in "
      "'max_split_size_mb:128,garbage_collection_threshold:0.8'";
  try {
    return Parse();
  } catch (const c10::ValueError& error) {
    fault = error.msg();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): `fault` says it better.
  }
  const std::vector<const char*> names = VariablesSet();
  if (names.empty()) return {.fault = "The allocator's settings are malformed: " + fault};
  return {.fault = c10::str(names[0], "='", std::getenv(names[0]), "' is malformed: ", fault)};
}

}  // namespace

const MemorySettings& UseMemorySettings() {
  static const MemorySettings settings = [] {
    const Reading reading = Read();
    TORCH_CHECK(reading.fault.empty(), ValidUtf8(reading.fault));
    const std::vector<const char*> names = VariablesSet();
    if (!reading.unused_keys.empty()) {
      TORCH_WARN("These keys of ", names.empty() ? "the allocator's settings" : names[0],
                 " have no effect on the ", c10::kPrivateUse1,
                 " device: ", ValidUtf8(c10::Join(", ", reading.unused_keys)), ".");
    }
    const std::string in_force = AcceleratorAllocatorConfig::last_allocator_settings();
    if (!names.empty() && in_force != std::getenv(names[0])) {
      TORCH_WARN("The present value of ", names[0], " has no effect, since torch had taken '",
                 ValidUtf8(in_force), "' before. Set it before the imports.");
    }
    for (size_t each = 1; each < names.size(); ++each) {
      if (std::string_view(std::getenv(names[each])) == std::getenv(names[0])) continue;
      TORCH_WARN(names[each], " has no effect, since torch reads ", names[0], " in its place.");
    }
    return reading.settings;
  }();
  return settings;
}

std::string WhyMemorySettingsAreMalformed() {
  // torch looks at the environment only once, so it must not be asked while there is nothing yet.
  return VariablesSet().empty() ? "" : Read().fault;
}

size_t RoundedByDivisions(size_t bytes) {
  const size_t divisions = AcceleratorAllocatorConfig::roundup_power2_divisions(bytes);
  const size_t step = divisions > 1 ? std::max<size_t>(std::bit_floor(bytes) / divisions, 1) : 1;
  return (bytes + step - 1) / step * step;
}

}  // namespace tenon
