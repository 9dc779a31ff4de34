#include "device/memory/support/stream_fence.h"

#include <algorithm>

#include "device/driver/interrupt.h"
#include "device/stream/caller.h"
#include "device/stream/stream_table.h"

namespace tenon {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kPatience(10);

}  // namespace

bool IsLeased(Stream stream) { return stream.id() >= kFirstLeased; }

std::vector<Stream> BusyProgramStreams(c10::DeviceIndex device) {
  const StreamTable& table = TableOf(device);
  std::vector<Stream> busy;
  for (int slot = 0; slot < kFirstLeased; ++slot) {
    if (table.slots[slot].handle == nullptr) continue;
    const Stream stream(c10::Stream(c10::Stream::UNSAFE, {kTenon, device}, slot));
    if (!stream.Query()) busy.push_back(stream);
  }
  return busy;
}

StreamFence::StreamFence(const std::vector<Stream>& streams) : deadline_(Clock::now() + kPatience) {
  for (const Stream stream : streams) events_.emplace_back().Record(stream);
}

bool StreamFence::Passed() const { return std::ranges::all_of(events_, &Event::Query); }

void StreamFence::Await() const {
  if (InBackground()) return;
  BeginWait();
  for (const Event& event : events_) {
    while (Clock::now() < deadline_ && !event.WaitAtMost(kWaitSlice)) ThrowIfInterrupted();
  }
}

}  // namespace tenon
