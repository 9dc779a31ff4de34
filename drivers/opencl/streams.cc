// A stream is an in-order queue, and an event is the last command that the queue had.
#include "drivers/opencl/context.h"

struct TenonStream {
  cl_command_queue queue;
  std::mutex order;  // Keeps `last` and the context's list in the queue's order.
  std::atomic<tenon::opencl::Command> last;
};

struct TenonEvent {
  bool timed;
  std::atomic<tenon::opencl::Command> last;
};

namespace tenon::opencl {
namespace {

// Positive until the command ends, and negative if it failed.
cl_int State(const Command& command) {
  return Info<cl_int>(CL(clGetEventInfo), command.get(), CL_EVENT_COMMAND_EXECUTION_STATUS);
}

// Forgets the commands that have ended. The caller holds the context's mutex.
void Reap(TenonContext* context, auto& commands) {
  for (; !commands.empty() && State(commands[0].first) <= 0; commands.pop_front()) {
    const cl_int state = State(commands[0].first);
    if (state == CL_COMPLETE || !context->failure.empty()) continue;
    context->failure = Join(commands[0].second, " failed with OpenCL error ", state);
  }
}

void Keep(cl_event, cl_int, void* promise) {
  std::unique_ptr<std::promise<void>>(static_cast<std::promise<void>*>(promise))->set_value();
}

// OpenCL has no timed wait, so a callback ends it. TENON_FOREVER arrives as the longest timeout.
template <typename StreamOrEvent>
TenonStatus Wait(TenonContext* context, StreamOrEvent* awaited, uint64_t timeout_ns) {
  constexpr uint64_t kSlice = 50'000'000;
  const Command command = awaited->last;
  std::future<void> end;
  for (uint64_t spent = 0; command && State(command) > 0; spent += kSlice) {
    if (spent >= timeout_ns) return TENON_PENDING;
    if (spent == 0) {
      auto* promise = new std::promise<void>;
      end = promise->get_future();
      CL_CALL(clSetEventCallback, command.get(), CL_COMPLETE, Keep, promise);
    }
    if (spent > 0 && context->core->interrupted()) throw Error(TENON_INTERRUPTED, "interrupted");
    end.wait_for(std::chrono::nanoseconds(std::min(timeout_ns - spent, kSlice)));
  }
  if (cl_event done = command.get()) CL(clWaitForEvents)(1, &done);  // Makes its writes visible.
  const std::lock_guard lock(context->mutex);
  for (auto& [stream, commands] : context->pending) Reap(context, commands);
  if (!context->failure.empty()) throw Error(TENON_FAILED, context->failure);
  return TENON_OK;
}

// The runtime's threads are its own, so this can only leave them idle.
void Stop(TenonContext* context) {
  for (const auto& [stream, commands] : context->pending) CL(clFinish)(stream->queue);
}

void StreamCreate(TenonContext* context, int32_t device, int32_t, TenonStream** stream,
                  uintptr_t* native) {
  cl_device_id id = context->devices.at(device).id;
  auto* queue = CL_MAKE(clCreateCommandQueue, context->cl, id, CL_QUEUE_PROFILING_ENABLE);
  *stream = new TenonStream{queue};
  *native = reinterpret_cast<uintptr_t>(queue);
}

void StreamDestroy(TenonContext* context, TenonStream* stream) {
  CL_CALL(clReleaseCommandQueue, stream->queue);
  const std::lock_guard lock(context->mutex);
  context->pending.erase(stream);
  delete stream;
}

void StreamWaitEvent(TenonContext* context, TenonStream* stream, TenonEvent* event) {
  const Command command = event->last;
  cl_event awaited = command.get();
  if (awaited == nullptr) return;
  Enqueue(context, stream, "a wait for an event", [&](cl_command_queue queue, cl_event* done) {
    CL_CALL(clEnqueueBarrierWithWaitList, queue, 1, &awaited, done);
  });
}

void EventCreate(TenonContext*, int32_t, int32_t timed, TenonEvent** event) {
  *event = new TenonEvent{timed != 0};
}

void EventRecord(TenonContext* context, TenonEvent* event, TenonStream* stream) {
  const auto mark = [](cl_command_queue queue, cl_event* done) {
    CL_CALL(clEnqueueMarkerWithWaitList, queue, 0, nullptr, done);
  };
  event->last = event->timed ? Enqueue(context, stream, "an event", mark) : stream->last.load();
}

void EventElapsed(TenonContext*, TenonEvent* start, TenonEvent* end, double* milliseconds) {
  const auto time = [](const Command& mark) {
    return Info<int64_t>(CL(clGetEventProfilingInfo), mark.get(), CL_PROFILING_COMMAND_END);
  };
  *milliseconds = static_cast<double>(time(end->last) - time(start->last)) / 1e6;
}

}  // namespace

Command Enqueue(TenonContext* context, TenonStream* stream, const char* label,
                const std::function<void(cl_command_queue, cl_event*)>& add) {
  RefuseForkedChild();
  const std::lock_guard order(stream->order);
  cl_event done = nullptr;
  add(stream->queue, &done);
  Command command(done, CL(clReleaseEvent));
  CL_CALL(clFlush, stream->queue);
  const std::lock_guard lock(context->mutex);
  Reap(context, context->pending[stream]);
  context->pending[stream].emplace_back(command, label);
  stream->last = command;
  return command;
}

TenonRuntime WithStreams(TenonRuntime runtime) {
  runtime.stop = Guard<Stop>;
  runtime.stream_create = Guard<StreamCreate>;
  runtime.stream_destroy = Guard<StreamDestroy>;
  runtime.stream_wait = Guard<Wait<TenonStream>>;
  runtime.stream_wait_event = Guard<StreamWaitEvent>;
  runtime.event_create = Guard<EventCreate>;
  runtime.event_destroy = Guard<Delete<TenonEvent>>;
  runtime.event_record = Guard<EventRecord>;
  runtime.event_wait = Guard<Wait<TenonEvent>>;
  runtime.event_elapsed = Guard<EventElapsed>;
  return runtime;
}

}  // namespace tenon::opencl
