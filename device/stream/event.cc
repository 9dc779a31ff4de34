#include "device/stream/event.h"

#include <algorithm>
#include <utility>

#include "device/driver/errors.h"
#include "device/driver/interrupt.h"
#include "device/stream/late_failures.h"

namespace tenon {

Event::Event(Event&& other) noexcept
    : timing_(other.timing_),
      device_(other.device_),
      handle_(std::exchange(other.handle_, nullptr)) {}

Event& Event::operator=(Event&& other) noexcept {
  std::swap(timing_, other.timing_);
  std::swap(device_, other.device_);
  std::swap(handle_, other.handle_);
  return *this;
}

Event::~Event() {
  if (handle_ == nullptr || InBadFork()) return;
  const Driver* driver = FindDriver();
  driver->runtime.event_destroy(driver->context, handle_);
}

void Event::Record(Stream stream) {
  const Driver& driver = UseDriver();
  if (handle_ == nullptr) {
    device_ = stream.device_index();
    Check(driver.runtime.event_create(driver.context, device_, timing_ == Timing::kOn, &handle_),
          "Creating an event");
  }
  TORCH_CHECK(device_ == stream.device_index(), "An event of tenon:", int{device_},
              " cannot be recorded on a stream of ", stream.device());
  Check(driver.runtime.event_record(driver.context, handle_, stream.handle()),
        "Recording an event");
}

void Event::Block(Stream stream) const {
  if (handle_ == nullptr) return;
  const Driver& driver = UseDriver();
  Check(driver.runtime.stream_wait_event(driver.context, stream.handle(), handle_),
        "Making a stream wait for an event");
}

bool Event::WaitAtMost(std::chrono::nanoseconds timeout) const {
  if (handle_ == nullptr) return true;
  const Driver& driver = UseDriver();
  return WaitFinished(
      driver.runtime.event_wait(driver.context, handle_, std::max<int64_t>(timeout.count(), 0)),
      "Waiting for the device");
}

void Event::Synchronize() const {
  while (!WaitAtMost(kWaitSlice)) ThrowIfInterrupted();
}

double Event::MillisecondsUntil(const Event& end) const {
  const Driver& driver = UseDriver();
  TORCH_CHECK_NOT_IMPLEMENTED(driver.runtime.event_elapsed, "The ", driver.name,
                              " driver cannot time events.");
  TORCH_CHECK_VALUE(timing_ == Timing::kOn && end.timing_ == Timing::kOn,
                    "elapsed_time needs both events to be made with enable_timing=True.");
  TORCH_CHECK_VALUE(handle_ && end.handle_ && device_ == end.device_,
                    "elapsed_time needs both events to be recorded, on one device.");
  TORCH_CHECK(Query() && end.Query(),
              "elapsed_time needs both events to be completed. Synchronize them first.");
  double milliseconds = 0;
  Check(driver.runtime.event_elapsed(driver.context, handle_, end.handle_, &milliseconds),
        "Timing two events");
  return milliseconds;
}

}  // namespace tenon
