// The slots that Stream values name.
#ifndef TENON_DEVICE_STREAM_STREAM_TABLE_H_
#define TENON_DEVICE_STREAM_STREAM_TABLE_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>

#include "device/driver/loader.h"

namespace tenon {

struct History;

// Slot 0 is the default stream. A pool for each priority follows, and then the leased streams.
inline constexpr int kPoolSize = 32;
inline constexpr int kPriorities = 4;
inline constexpr int kFirstLeased = 1 + kPoolSize * kPriorities;
inline constexpr int kSlots = 8192;

struct Slot {
  std::atomic<TenonStream*> handle{nullptr};  // Null until the stream's first use.
  uintptr_t native = 0;
  History* history = nullptr;      // Set before the handle.
  std::atomic<bool> lent = false;  // Whether `native` has been given out.
};

struct StreamTable {
  std::mutex mutex;
  std::array<Slot, kSlots> slots;
  std::array<std::atomic<uint32_t>, kPriorities> turn{};
  std::atomic<int> end{kFirstLeased};
  std::deque<int16_t> returned;
};

inline StreamTable& TableOf(c10::DeviceIndex device) {
  static auto* const tables = new StreamTable[DeviceCount()];
  return tables[device];
}

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_STREAM_TABLE_H_
