#include "drivers/cuda/runtime/loading.h"

#include <array>
#include <atomic>
#include <chrono>

namespace tenon::cuda {
namespace {

using Clock = std::chrono::system_clock;  // The sanitizers know no timed lock on another.

constexpr std::chrono::milliseconds kBriefLoad(100);

struct Gate {
  std::shared_timed_mutex mutex;
  std::atomic<Clock::time_point> load_began;
};

Gate& GateOf(int gpu) {
  static std::array<Gate, 128> gates;
  return gates.at(gpu);
}

}  // namespace

std::unique_lock<std::shared_timed_mutex> LockForLoad(int gpu) {
  Gate& gate = GateOf(gpu);
  gate.load_began = Clock::now();
  return std::unique_lock(gate.mutex);
}

std::shared_lock<std::shared_timed_mutex> LockForCall(int gpu) {
  return std::shared_lock(GateOf(gpu).mutex);
}

std::shared_lock<std::shared_timed_mutex> LockForQuery(int gpu) {
  Gate& gate = GateOf(gpu);
  std::shared_lock lock(gate.mutex, std::try_to_lock);
  if (lock) return lock;
  return {gate.mutex, gate.load_began.load() + kBriefLoad};
}

}  // namespace tenon::cuda
