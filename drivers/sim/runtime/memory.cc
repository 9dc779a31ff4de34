// Level 1: devices, memory, copies, streams and events.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <memory>

#include "drivers/sim/runtime/context.h"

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
namespace {

constexpr uint64_t kAlignment = 256;
constexpr int kHighestPriority = -3;
// Fresh memory reads as NaN or -1. Past this much it is left alone, and costs nothing until used.
constexpr uint64_t kPoisonedBytes = 32 << 20;

TenonStatus Start(const TenonCore* core, TenonContext** context, int32_t* device_count) {
  return drivers::Guarded(core, [&] {
    *context = new TenonContext{.core = core, .settings = ReadSettings()};
    *device_count = (*context)->settings.device_count;
  });
}

void Stop(TenonContext* context) {
  for (const auto& comm : context->communicators.All()) {
    kCollectives.abort(context, comm.get(), "the driver stopped");
  }
  const auto streams = context->streams.All();
  for (const auto& stream : streams) stream->Cancel();
  for (const auto& stream : streams) stream->Join();
  delete context;
}

void DeviceInfo(TenonContext* context, int32_t device, TenonDeviceInfo* info) {
  context->CheckDevice(device);
  std::snprintf(info->name, sizeof(info->name), "Tenon simulated device");
  info->flags = context->settings.unified ? TENON_DEVICE_HOST_ADDRESSABLE : 0;
  info->total_memory = context->settings.memory_bytes;
  info->alignment = kAlignment;
  info->highest_priority = kHighestPriority;
  info->compute_units = 1;
}

void FreeMemory(TenonContext* context, int32_t device, uint64_t* bytes) {
  context->CheckDevice(device);
  *bytes = context->settings.memory_bytes - context->used_bytes[device];
}

void Allocate(TenonContext* context, int32_t device, uint64_t bytes, TenonMemory** memory,
              void** address) {
  context->CheckDevice(device);
  if (context->FaultDue(kAllocation)) throw Error(TENON_OUT_OF_MEMORY, "injected allocation fault");
  std::atomic<uint64_t>& used = context->used_bytes[device];
  uint64_t before = used;
  do {
    if (const uint64_t free = context->settings.memory_bytes - before; bytes > free) {
      throw Error(TENON_OUT_OF_MEMORY, bytes, " bytes were asked for, and ", free, " are free.");
    }
  } while (!used.compare_exchange_weak(before, before + bytes));
  void* data = nullptr;
  if (posix_memalign(&data, kAlignment, std::max<uint64_t>(bytes, 1)) != 0) {
    used -= bytes;
    throw Error(TENON_OUT_OF_MEMORY, "The host has no room to simulate ", bytes, " more bytes.");
  }
  std::memset(data, 0xff, std::min(bytes, kPoisonedBytes));
  *memory = context->memories.Add(std::make_shared<TenonMemory>(
      TenonMemory{device, bytes, {static_cast<std::byte*>(data), std::free}}));
  *address = context->settings.unified ? data : nullptr;
}

// Device memory comes from malloc, so that sanitizers see its bounds. But glibc keeps freed blocks
// in each thread's arena, where they would look like a leak.
void ReturnPages(const TenonMemory& memory) {
  const size_t page = sysconf(_SC_PAGESIZE);
  void* first = memory.data.get();
  size_t bytes = memory.bytes;
  if (std::align(page, page, first, bytes)) madvise(first, bytes - bytes % page, MADV_DONTNEED);
}

void Release(TenonContext* context, int32_t device, TenonMemory* handle) {
  const auto memory = context->memories.Find(handle);
  Require(memory->device == device, "Memory of device ", memory->device, " was released on ",
          device, ".");
  // The handle table and this function are two owners. Any other is queued work.
  Require(memory.use_count() == 2, "Memory was released while queued work uses it.");
  context->memories.Remove(handle);
  ReturnPages(*memory);
  context->used_bytes[device] -= memory->bytes;
}

void CopyPitched(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
                 uint64_t to_pitch, const TenonBuffer* from, uint64_t from_pitch,
                 uint64_t row_bytes, uint64_t rows) {
  Job job(context, launch);
  Require(to->device == launch->device || from->device == launch->device,
          "Neither end of a copy is on its launch's device.");
  if (rows == 0 || row_bytes == 0) return;
  std::byte* target = job.Anywhere(to, (rows - 1) * to_pitch + row_bytes);
  const std::byte* source = job.Anywhere(from, (rows - 1) * from_pitch + row_bytes);
  job.Submit(kCopy, [=] {
    for (uint64_t row = 0; row < rows; ++row) {
      std::byte* out = target + row * to_pitch;
      const std::byte* in = source + row * from_pitch;
      Require(out + row_bytes <= in || in + row_bytes <= out, "The ends of a copy overlap.");
      std::memcpy(out, in, row_bytes);
    }
  });
}

void Copy(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
          const TenonBuffer* from, uint64_t bytes) {
  CopyPitched(context, launch, to, 0, from, 0, bytes, 1);
}

void StreamCreate(TenonContext* context, int32_t device, int32_t priority, TenonStream** stream,
                  uintptr_t* native) {
  context->CheckDevice(device);
  Require(kHighestPriority <= priority && priority <= 0, "There is no priority ", priority, ".");
  const Settings& settings = context->settings;
  const uint64_t number = ++context->streams_created;
  const TenonStream::Pace pace = {
      .seed = settings.seed * 0x9e3779b97f4a7c15 + number,
      .largest_random_delay = settings.largest_delay,
      .fixed_delay = settings.slow_priority_delay * (priority == kHighestPriority ? 1 : 0)};
  *stream = context->streams.Add(std::make_shared<TenonStream>(device, pace));
  *native = number;
}

void StreamDestroy(TenonContext* context, TenonStream* handle) {
  const auto stream = context->streams.Find(handle);
  Require(stream->Wait(stream->end(), 0), "A stream was destroyed while it had work.");
  context->streams.Remove(handle);
  stream->Cancel();
  stream->Join();
}

TenonStatus StreamWait(TenonContext* context, TenonStream* handle, int64_t timeout_ns) {
  const auto stream = context->streams.Find(handle);
  return stream->Wait(stream->end(), timeout_ns) ? TENON_OK : TENON_PENDING;
}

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

}  // namespace

const TenonRuntime kRuntime = {
    .size = sizeof(TenonRuntime),
    .start = Start,
    .stop = Guard<Stop>,
    .device_info = Guard<DeviceInfo>,
    .free_memory = Guard<FreeMemory>,
    .allocate = Guard<Allocate>,
    .release = Guard<Release>,
    .copy = Guard<Copy>,
    .copy_pitched = Guard<CopyPitched>,
    .stream_create = Guard<StreamCreate>,
    .stream_destroy = Guard<StreamDestroy>,
    .stream_wait = Guard<StreamWait>,
    .stream_wait_event = Guard<StreamWaitEvent>,
    .event_create = Guard<EventCreate>,
    .event_destroy = Guard<EventDestroy>,
    .event_record = Guard<EventRecord>,
    .event_wait = Guard<EventWait>,
    .event_elapsed = Guard<EventElapsed>,
};

}  // namespace tenon::sim
