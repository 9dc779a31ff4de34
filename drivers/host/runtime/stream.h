// Copies and kernels run on the calling thread, so the only work that a stream can hold is what
// runs elsewhere: queued collectives. A stream is the set of those, and an event a copy of the set.
#ifndef TENON_DRIVERS_HOST_RUNTIME_STREAM_H_
#define TENON_DRIVERS_HOST_RUNTIME_STREAM_H_

#include <atomic>
#include <cstdint>
#include <mutex>

#include "drivers/host/runtime/completion.h"
#include "tenon/driver.h"

namespace tenon::host {

class Stream {
 public:
  bool idle() const { return idle_.load(std::memory_order_acquire); }
  // What later work must wait for.
  Completions Pending();
  void Add(const Completions& completions);
  // As WaitForAll.
  bool Wait(const TenonCore* core, int64_t timeout_ns);
  // Makes the calling thread the place where the stream's next work may run. It leaves a failure
  // to be reported by a wait.
  void Drain(const TenonCore* core) {
    if (!idle()) WaitForEnd(core, Pending(), TENON_FOREVER);
  }

 private:
  void DropSettled();

  std::atomic<bool> idle_ = true;
  std::mutex mutex_;
  Completions pending_;
};

}  // namespace tenon::host

struct TenonStream : tenon::host::Stream {};

#endif  // TENON_DRIVERS_HOST_RUNTIME_STREAM_H_
