// An event is a position on a stream.
#include <chrono>

#include "drivers/sim/runtime/context.h"
#include "drivers/sim/runtime/runtime.h"

struct TenonEvent {
  struct Record {
    std::shared_ptr<TenonStream> stream;  // Null before the first record.
    uint64_t position = 0;
    std::shared_ptr<std::atomic<std::chrono::steady_clock::time_point>> time;
  };

  Record latest() {
    const std::lock_guard lock(mutex);
    return record;
  }

  const int device;
  const bool timed;
  std::mutex mutex;
  Record record;
};

namespace tenon::sim {

void StreamWaitEvent(TenonContext* context, TenonStream* stream, TenonEvent* event) {
  const auto record = context->events.Find(event)->latest();
  if (record.stream) context->streams.Find(stream)->Follow(record.stream, record.position);
}

void EventCreate(TenonContext* context, int32_t device, int32_t timed, TenonEvent** event) {
  context->CheckDevice(device);
  *event = context->events.Add(std::make_shared<TenonEvent>(device, timed != 0));
}

void EventDestroy(TenonContext* context, TenonEvent* event) { context->events.Remove(event); }

void EventRecord(TenonContext* context, TenonEvent* handle, TenonStream* stream) {
  const auto event = context->events.Find(handle);
  TenonEvent::Record record = {context->streams.Find(stream)};
  Require(record.stream->device() == event->device, "An event of device ", event->device,
          " was recorded on a stream of device ", record.stream->device(), ".");
  if (event->timed) {
    record.time = std::make_shared<std::atomic<std::chrono::steady_clock::time_point>>();
    record.stream->Submit("", [time = record.time] { *time = std::chrono::steady_clock::now(); });
  }
  record.position = record.stream->end();
  const std::lock_guard lock(event->mutex);
  event->record = std::move(record);
}

TenonStatus EventWait(TenonContext* context, TenonEvent* event, int64_t timeout_ns) {
  const auto record = context->events.Find(event)->latest();
  const bool done = !record.stream || record.stream->Wait(record.position, timeout_ns);
  return done ? TENON_OK : TENON_PENDING;
}

void EventElapsed(TenonContext* context, TenonEvent* start, TenonEvent* end, double* milliseconds) {
  const auto time = [&](TenonEvent* event) {
    const auto record = context->events.Find(event)->latest();
    Require(record.time && record.time->load().time_since_epoch().count() != 0,
            "Elapsed time needs two timed events that have completed.");
    return record.time->load();
  };
  *milliseconds = std::chrono::duration<double, std::milli>(time(end) - time(start)).count();
}

}  // namespace tenon::sim
