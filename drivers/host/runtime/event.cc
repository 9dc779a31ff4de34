// An event is a copy of what its stream had pending at the latest record.
#include <algorithm>
#include <mutex>
#include <optional>
#include <utility>

#include "drivers/host/runtime/context.h"
#include "drivers/host/runtime/runtime.h"
#include "drivers/host/runtime/stream.h"

namespace tenon::host {

class Event {
 public:
  explicit Event(bool timed) : timed_(timed) {}

  void Record(Stream& stream);
  Completions Pending();
  // As Stream::Wait.
  bool Wait(const TenonCore* core, int64_t timeout_ns);
  // When the stream reached the latest record.
  Clock::time_point ReachedAt();

 private:
  const bool timed_;
  std::mutex mutex_;
  Completions pending_;
  std::optional<Clock::time_point> recorded_at_;
};

void Event::Record(Stream& stream) {
  Completions pending = stream.Pending();
  const std::lock_guard lock(mutex_);
  pending_ = std::move(pending);
  if (timed_) recorded_at_ = Clock::now();
}

Completions Event::Pending() {
  const std::lock_guard lock(mutex_);
  return pending_;
}

bool Event::Wait(const TenonCore* core, int64_t timeout_ns) {
  return WaitForAll(core, Pending(), timeout_ns);
}

Clock::time_point Event::ReachedAt() {
  const std::lock_guard lock(mutex_);
  if (!recorded_at_) throw Error(TENON_INVALID, "both events must be timed, and recorded");
  Clock::time_point time = *recorded_at_;
  for (const auto& completion : pending_) {
    if (!completion->done()) throw Error(TENON_INVALID, "both events must have completed");
    time = std::max(time, completion->finished_at());
  }
  return time;
}

}  // namespace tenon::host

struct TenonEvent : tenon::host::Event {
  using Event::Event;
};

namespace tenon::host {

void StreamWaitEvent(TenonContext*, TenonStream* stream, TenonEvent* event) {
  stream->Add(event->Pending());
}

void EventCreate(TenonContext* context, int32_t device, int32_t timed, TenonEvent** event) {
  context->CheckDevice(device);
  *event = new TenonEvent(timed != 0);
}

void EventDestroy(TenonContext*, TenonEvent* event) { delete event; }

void EventRecord(TenonContext*, TenonEvent* event, TenonStream* stream) { event->Record(*stream); }

TenonStatus EventWait(TenonContext* context, TenonEvent* event, int64_t timeout_ns) {
  return event->Wait(context->core, timeout_ns) ? TENON_OK : TENON_PENDING;
}

void EventElapsed(TenonContext*, TenonEvent* start, TenonEvent* end, double* milliseconds) {
  const auto elapsed = end->ReachedAt() - start->ReachedAt();
  *milliseconds = std::chrono::duration<double, std::milli>(elapsed).count();
}

}  // namespace tenon::host
