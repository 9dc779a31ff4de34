// How a cache that is at its bound lets the device catch up, so as to reuse memory that was freed.
#ifndef TENON_DEVICE_MEMORY_SUPPORT_STREAM_FENCE_H_
#define TENON_DEVICE_MEMORY_SUPPORT_STREAM_FENCE_H_

#include <chrono>
#include <vector>

#include "device/stream/event.h"
#include "device/stream/stream.h"

namespace tenon {

// The core's own streams carry collectives and messages, which end only when a peer acts.
bool IsLeased(Stream stream);
// The streams of the device that a program can name, and that have work left.
std::vector<Stream> BusyProgramStreams(c10::DeviceIndex device);

// The work that some streams had queued when it was made. Any thread may ask about it.
class StreamFence {
 public:
  explicit StreamFence(const std::vector<Stream>& streams);

  bool Passed() const;
  // The work may wait for a peer that waits for this thread. So this gives up some seconds after
  // the fence was made, and at once in background work. Call it with no lock held.
  void Await() const;

 private:
  std::vector<Event> events_;
  std::chrono::steady_clock::time_point deadline_;
};

}  // namespace tenon

#endif  // TENON_DEVICE_MEMORY_SUPPORT_STREAM_FENCE_H_
