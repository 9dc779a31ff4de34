#include "ops/sleep.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "device/driver/errors.h"
#include "device/driver/interrupt.h"
#include "device/memory/segments.h"
#include "device/memory/transfer.h"
#include "device/stream/trace.h"
#include "ops/kernel_call.h"
#include "portable/runtime/call.h"

namespace tenon {
namespace {

constexpr const char* kLabel = "_sleep";
constexpr int64_t kCyclesPerTurn = 4, kBytesPerCycle = 8;
// Large, so that the host queues a copy in much less time than the device takes to run it.
constexpr size_t kBallastBytes = size_t{16} << 20;

// Each turn needs the one before, and no compiler has a closed form for them.
constexpr const char* kSpin = R"(
typedef struct { long offset, turns; } Words;
TENON_KERNEL void tenon_main(TENON_GLOBAL char* memory, const Words words) {
  if (TENON_ITEM != 0) return;
  unsigned int state = (unsigned int)words.turns;
  for (long turn = 0; turn < words.turns; ++turn) state = (state ^ state >> 15) * 2654435761u;
  *(TENON_GLOBAL unsigned int*)(memory + words.offset) = state;
}
)";

struct Ballast {
  char* base = nullptr;
  size_t bytes = 0;
};

// Memory whose contents do not matter, so all streams share it. It is kept out of the cache, since
// tests sleep in order to see which block the cache hands out next.
Ballast BallastOf(c10::DeviceIndex device) {
  static auto& mutex = *new std::mutex;
  static std::array<Ballast, kMaxDevices> all;
  const TenonDeviceInfo& info = UseDriver().devices[device];
  const std::scoped_lock lock(mutex);
  Ballast& ballast = all[device];
  size_t bytes = HasCompiler() ? 4096 : kBallastBytes;
  if (info.max_allocation != 0) bytes = std::min<size_t>(bytes, info.max_allocation);
  for (; ballast.base == nullptr; bytes /= 2) {
    if (bytes < 2 * kBytesPerCycle) ThrowFailure(TENON_OUT_OF_MEMORY, kLabel);
    ballast = {AllocateSegment(device, bytes), bytes};
  }
  return ballast;
}

bool Spin(Place place, int64_t cycles) {
  if (PortableKernels() == nullptr) return false;
  const TenonBuffer result = Locate(place.device, place.address, sizeof(uint32_t));
  const LaunchLabel label(kLabel);
  return KernelCall(place.device).Launch([&](const TenonLaunch& launch) {
    return portable::Call::Run(launch, [&](portable::Call& call) {
      call.Add(kSpin, {result.memory},
               {static_cast<int64_t>(result.offset), cycles / kCyclesPerTurn}, 1);
    });
  });
}

}  // namespace

void Sleep(int64_t cycles) {
  const Stream stream = Stream::Current();
  if (cycles <= 0) return;
  const Ballast ballast = BallastOf(stream.device_index());
  const Place place{stream.device(), ballast.base};
  const TracedWork traced(stream, kLabel, WorkKind::kDriver);
  if (Spin(place, cycles)) return;
  const size_t half = ballast.bytes / 2;
  for (int64_t part = 0; cycles > 0; cycles -= part) {
    part = std::min(cycles, static_cast<int64_t>(half) / kBytesPerCycle);
    CopyBytes(place + half, place, part * kBytesPerCycle, stream, kLabel);
    ThrowIfInterrupted();
  }
}

}  // namespace tenon
