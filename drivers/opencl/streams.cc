// A stream is an in-order queue, and an event is the last command that the queue had.
#include <atomic>
#include <chrono>
#include <condition_variable>

#include "drivers/opencl/context.h"

struct TenonStream {
  cl_command_queue queue;
  std::mutex order;  // Keeps the context's list in the queue's order.
};

struct TenonEvent {
  bool timed;
  tenon::opencl::Completion record;  // Under the context's mutex.
};

namespace tenon::opencl {
namespace {

cl_int State(const Completion& command) {
  return Info<cl_int>(CL(clGetEventInfo), command.get(), CL_EVENT_COMMAND_EXECUTION_STATUS);
}

// Forgets the commands that have ended. The caller holds the context's mutex.
void Reap(TenonContext* context, auto& commands) {
  for (cl_int state = 0; !commands.empty(); commands.pop_front()) {
    if (state = State(commands.front().first); state > CL_COMPLETE) return;
    if (state == CL_COMPLETE || !context->failure.empty()) continue;
    context->failure = Join(commands.front().second, " failed with OpenCL error ", state);
  }
}

Completion Last(TenonContext* context, TenonStream* stream) {
  const std::lock_guard lock(context->mutex);
  const auto& commands = context->pending[stream];
  return commands.empty() ? nullptr : commands.back().first;
}

Completion Record(TenonContext* context, TenonEvent* event) {
  const std::lock_guard lock(context->mutex);
  return event->record;
}

// OpenCL has no timed wait, so a callback wakes the caller.
TenonStatus Wait(TenonContext* context, const Completion& command, int64_t timeout_ns) {
  using namespace std::chrono;
  static auto& mutex = *new std::mutex;  // Never destroyed, since a callback may come at exit.
  static auto& ended = *new std::condition_variable;
  static std::atomic<uint64_t> calls = 0;
  constexpr auto wake = [](cl_event, cl_int, void*) {
    const std::lock_guard lock(mutex);
    ++calls;
    ended.notify_all();
  };
  const auto start = steady_clock::now();
  for (bool first = true; command; first = false) {
    const uint64_t seen = calls;
    if (State(command) <= CL_COMPLETE) break;
    const nanoseconds spent = steady_clock::now() - start;
    const auto left = nanoseconds(timeout_ns == TENON_FOREVER ? INT64_MAX : timeout_ns) - spent;
    if (left <= 0ns) return TENON_PENDING;
    if (first) CL_CALL(clSetEventCallback, command.get(), CL_COMPLETE, wake, nullptr);
    if (!first && context->core->interrupted()) throw Error(TENON_INTERRUPTED, "interrupted");
    std::unique_lock lock(mutex);
    ended.wait_for(lock, std::min<nanoseconds>(left, 50ms), [&] { return calls != seen; });
  }
  const std::lock_guard lock(context->mutex);
  for (auto& [stream, commands] : context->pending) Reap(context, commands);
  if (!context->failure.empty()) throw Error(TENON_FAILED, context->failure);
  return TENON_OK;
}

void StreamCreate(TenonContext* context, int32_t device, int32_t, TenonStream** stream,
                  uintptr_t* native) {
  *stream = new TenonStream{CL_MAKE(clCreateCommandQueue, context->cl,
                                    context->devices.at(device).id, CL_QUEUE_PROFILING_ENABLE)};
  *native = reinterpret_cast<uintptr_t>((*stream)->queue);
}

void StreamDestroy(TenonContext* context, TenonStream* stream) {
  CL_CALL(clReleaseCommandQueue, stream->queue);
  const std::lock_guard lock(context->mutex);
  context->pending.erase(stream);
  delete stream;
}

TenonStatus StreamWait(TenonContext* context, TenonStream* stream, int64_t timeout_ns) {
  return Wait(context, Last(context, stream), timeout_ns);
}

void StreamWaitEvent(TenonContext* context, TenonStream* stream, TenonEvent* event) {
  const Completion record = Record(context, event);
  cl_event awaited = record.get();
  if (awaited == nullptr) return;
  Enqueue(context, stream, "a wait for an event", [&](cl_command_queue queue, cl_event* done) {
    CL_CALL(clEnqueueBarrierWithWaitList, queue, 1, &awaited, done);
  });
}

void EventCreate(TenonContext*, int32_t, int32_t timed, TenonEvent** event) {
  *event = new TenonEvent{timed != 0};
}

void EventDestroy(TenonContext*, TenonEvent* event) {
  RefuseForkedChild();
  delete event;
}

void EventRecord(TenonContext* context, TenonEvent* event, TenonStream* stream) {
  const auto mark = [](cl_command_queue queue, cl_event* done) {
    CL_CALL(clEnqueueMarkerWithWaitList, queue, 0, nullptr, done);
  };
  Completion last =
      event->timed ? Enqueue(context, stream, "an event", mark) : Last(context, stream);
  const std::lock_guard lock(context->mutex);
  event->record.swap(last);
}

TenonStatus EventWait(TenonContext* context, TenonEvent* event, int64_t timeout_ns) {
  return Wait(context, Record(context, event), timeout_ns);
}

void EventElapsed(TenonContext* context, TenonEvent* start, TenonEvent* end, double* milliseconds) {
  const auto time = [&](TenonEvent* event) {
    return Info<int64_t>(CL(clGetEventProfilingInfo), Record(context, event).get(),
                         CL_PROFILING_COMMAND_END);
  };
  *milliseconds = static_cast<double>(time(end) - time(start)) / 1e6;
}

}  // namespace

Completion Enqueue(TenonContext* context, TenonStream* stream, const char* label,
                   const std::function<void(cl_command_queue, cl_event*)>& command) {
  RefuseForkedChild();
  const std::lock_guard order(stream->order);
  cl_event done = nullptr;
  command(stream->queue, &done);
  Completion completion(done, CL(clReleaseEvent));
  CL_CALL(clFlush, stream->queue);
  const std::lock_guard lock(context->mutex);
  auto& commands = context->pending[stream];
  Reap(context, commands);
  commands.emplace_back(completion, label);
  return completion;
}

void Drain(TenonContext* context) {
  RefuseForkedChild();
  const std::lock_guard lock(context->mutex);
  for (const auto& [stream, commands] : context->pending) CL(clFinish)(stream->queue);
}

void AddStreams(TenonRuntime& runtime) {
  runtime.stream_create = Guard<StreamCreate>;
  runtime.stream_destroy = Guard<StreamDestroy>;
  runtime.stream_wait = Guard<StreamWait>;
  runtime.stream_wait_event = Guard<StreamWaitEvent>;
  runtime.event_create = Guard<EventCreate>;
  runtime.event_destroy = Guard<EventDestroy>;
  runtime.event_record = Guard<EventRecord>;
  runtime.event_wait = Guard<EventWait>;
  runtime.event_elapsed = Guard<EventElapsed>;
}

}  // namespace tenon::opencl
