// What PYTORCH_ALLOC_CONF asks of the caches. torch parses it, and the keys mean what they do on
// CUDA.
#ifndef TENON_DEVICE_MEMORY_SETTINGS_H_
#define TENON_DEVICE_MEMORY_SETTINGS_H_

#include <cstddef>
#include <cstdint>
#include <string>

namespace tenon {

// Sizes are in bytes.
struct MemorySettings {
  size_t shared_segment = size_t{20} << 20;
  size_t max_split = SIZE_MAX;
  size_t max_non_split_rounding = 0;
  bool rounds_up = false;  // Whether RoundedByDivisions can change a size.
  double collection_threshold = 0;
  double memory_fraction = 1;
  size_t largest_rounded_pinned = SIZE_MAX;
  size_t largest_cached_pinned = SIZE_MAX;
};

// The first call to succeed fixes them, and warns of the keys that have no effect. It comes with
// the first use of memory, since scripts often set the variable after their imports.
const MemorySettings& UseMemorySettings();
// What UseMemorySettings would throw, or nothing.
std::string WhyMemorySettingsAreMalformed();

// Applies roundup_power2_divisions.
size_t RoundedByDivisions(size_t bytes);

}  // namespace tenon

#endif  // TENON_DEVICE_MEMORY_SETTINGS_H_
