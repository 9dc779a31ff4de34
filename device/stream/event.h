// Events, with CUDA's rules.
#ifndef TENON_DEVICE_STREAM_EVENT_H_
#define TENON_DEVICE_STREAM_EVENT_H_

#include <chrono>

#include "device/stream/stream.h"

namespace tenon {

// It belongs to the device of its first record, and until then counts as complete.
class Event {
 public:
  enum class Timing { kOff, kOn };

  explicit Event(Timing timing = Timing::kOff) : timing_(timing) {}
  Event(Event&& other) noexcept;
  Event& operator=(Event&& other) noexcept;
  ~Event();

  void Record(Stream stream);
  // Later work on `stream` waits for the latest record. The host does not wait.
  void Block(Stream stream) const;
  // These three throw a failure of the work that they cover. Only Synchronize can be interrupted.
  bool Query() const { return WaitAtMost({}); }
  bool WaitAtMost(std::chrono::nanoseconds timeout) const;
  void Synchronize() const;
  double MillisecondsUntil(const Event& end) const;

 private:
  friend class Stream;

  Timing timing_;
  c10::DeviceIndex device_ = -1;
  TenonEvent* handle_ = nullptr;
};

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_EVENT_H_
