#include "device/stream/event.h"

#include <algorithm>
#include <utility>

#include "device/driver/errors.h"
#include "device/driver/interrupt.h"
#include "device/driver/visible_devices.h"
#include "device/stream/driver_wait.h"
#include "device/stream/spoiled_work.h"

namespace tenon {
namespace {

void DestroyEvent(TenonEvent* handle) {
  const Driver* driver = FindDriver();
  if (!InBadFork()) driver->runtime.event_destroy(driver->context, handle);
}

}  // namespace

Event::Event(Event&& other) noexcept
    : timing_(other.timing_), stream_(other.stream_), latest_(std::move(other.latest_)) {}

Event& Event::operator=(Event&& other) noexcept {
  std::swap(timing_, other.timing_);
  std::swap(stream_, other.stream_);
  std::swap(latest_, other.latest_);
  return *this;
}

std::shared_ptr<const Coverage> Event::latest() const {
  const std::scoped_lock lock(mutex_);
  return latest_;
}

std::optional<Stream> Event::stream() const {
  const std::scoped_lock lock(mutex_);
  return stream_;
}

// Each record has a driver's event of its own, because streams that waited for an earlier one keep
// that.
void Event::Record(Stream stream) {
  const Driver& driver = UseDriver();
  const Stream earlier = this->stream().value_or(stream);
  TORCH_CHECK(earlier.device() == stream.device(), "An event of ", earlier.device(),
              " cannot be recorded on a stream of ", stream.device());
  TenonEvent* handle = nullptr;
  Check(driver.runtime.event_create(driver.context, DriverIndex(stream.device_index()),
                                    timing_ == Timing::kOn, &handle),
        "Creating an event");
  std::shared_ptr<TenonEvent> owner(handle, DestroyEvent);
  auto coverage = std::make_shared<const Coverage>(stream.history().Record(std::move(owner), [&] {
    Check(driver.runtime.event_record(driver.context, handle, stream.handle()),
          "Recording an event");
  }));
  const std::scoped_lock lock(mutex_);
  stream_ = stream;
  latest_.swap(coverage);
}

void Event::Block(Stream stream) const {
  const auto coverage = latest();
  if (!coverage) return;
  const Driver& driver = UseDriver();
  History& history = stream.history();
  history.BeginChange(coverage.get());
  const TenonStatus status = driver.runtime.stream_wait_event(driver.context, stream.handle(),
                                                              coverage->front().event.get());
  history.EndWait(status == TENON_OK ? *coverage : Coverage());
  Check(status, "Making a stream wait for an event");
}

bool Event::WaitAtMost(std::chrono::nanoseconds timeout) const {
  const auto coverage = latest();
  if (!coverage) return true;
  UseDriver();
  return AwaitEvent(*coverage, timeout);
}

void Event::Drain() const {
  BeginWait();
  while (!WaitAtMost(kWaitSlice)) ThrowIfInterrupted();
}

void Event::ThrowIfSpoiled(Caller caller, Wait wait) const {
  const auto coverage = CallerMayBeOwed() ? latest() : nullptr;
  if (!coverage) return;
  const std::scoped_lock lock(HistoryMutex());
  if (const auto failure = TakeFailure(*coverage, caller, wait)) std::rethrow_exception(failure);
}

void Event::Synchronize(Wait wait) const {
  const Caller caller = Caller::Current();
  Drain();
  ThrowIfSpoiled(caller, wait);
}

bool Event::IsSoundFor(const void* communicator, Caller caller) const {
  const auto coverage = latest();
  if (!coverage) return true;
  std::unique_lock lock(HistoryMutex());
  if (std::ranges::any_of(*coverage, [&](auto& each) { return each.MayFail(communicator); })) {
    lock.unlock();
    if (!AwaitEvent(*coverage, {})) return false;
    lock.lock();
  }
  return !FindFailure(*coverage, caller);
}

bool Event::IsSpoiled() const {
  const auto coverage = failures_found != 0 ? latest() : nullptr;
  if (!coverage) return false;
  const std::scoped_lock lock(HistoryMutex());
  return tenon::IsSpoiled(*coverage);
}

void Event::AcknowledgeFailures() const {
  const auto coverage = latest();
  const std::scoped_lock lock(HistoryMutex());
  if (coverage) tenon::AcknowledgeFailures(coverage->front());
}

void Event::ForgetFailures() const {
  const auto coverage = latest();
  const std::scoped_lock lock(HistoryMutex());
  if (coverage) tenon::ForgetFailures(coverage->front());
}

double Event::MillisecondsUntil(const Event& end) const {
  const Driver& driver = UseDriver();
  TORCH_CHECK_NOT_IMPLEMENTED(driver.runtime.event_elapsed, "The ", driver.name,
                              " driver cannot time events.");
  TORCH_CHECK_VALUE(timing_ == Timing::kOn && end.timing_ == Timing::kOn,
                    "elapsed_time needs both events to be made with enable_timing=True.");
  const auto first = latest(), last = end.latest();
  const auto here = stream(), there = end.stream();
  TORCH_CHECK_VALUE(first && last && here && there,
                    "elapsed_time needs both events to be recorded.");
  TORCH_CHECK(here->device() == there->device(),
              "elapsed_time needs both events to be recorded on one device.");
  TORCH_CHECK(AwaitEvent(*first, {}) && AwaitEvent(*last, {}),
              "elapsed_time needs both events to be completed. Synchronize them first.");
  double milliseconds = 0;
  Check(driver.runtime.event_elapsed(driver.context, first->front().event.get(),
                                     last->front().event.get(), &milliseconds),
        "Timing two events");
  return milliseconds;
}

}  // namespace tenon
