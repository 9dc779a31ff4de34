// The host driver's tables: the machine's own cores and memory as a device.
#include "tenon/driver.h"

#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>
#include <set>

#include "drivers/common/error.h"
#include "drivers/common/settings.h"
#include "drivers/host/collectives/communicator.h"
#include "drivers/host/kernels/kernels.h"
#include "drivers/host/kernels/matmul.h"
#include "drivers/host/runtime/memory.h"
#include "drivers/host/runtime/parallel.h"
#include "drivers/host/runtime/stream.h"

// Shared, because a call may still be on its way out of an aborted communicator at its destroy.
struct TenonCommunicator {
  std::shared_ptr<tenon::host::Communicator> shared;
};

struct TenonContext {
  const TenonCore* core;
  int32_t device_count;
  bool single_copy;
  tenon::host::Heap heap;
  tenon::host::MatmulPrimitives primitives;
  std::mutex mutex;
  std::set<TenonCommunicator*> communicators;
};

namespace tenon::host {
namespace {

constexpr int64_t kBytesPerTask = 1 << 19;

// Makes a table entry of a function that may throw.
template <auto function>
constexpr auto kEntry = [](TenonContext* context, auto... arguments) -> TenonStatus {
  return drivers::Guarded(context->core, [&] { return function(context, arguments...); });
};

void CheckDevice(const TenonContext* context, int32_t device) {
  if (device < 0 || device >= context->device_count) {
    throw Error(TENON_INVALID, "there is no device ", device, ": the host driver has ",
                context->device_count, ", which TENON_DEVICE_COUNT sets");
  }
}

TenonStatus Start(const TenonCore* core, TenonContext** context, int32_t* device_count) {
  return drivers::Guarded(core, [&] {
    *device_count = drivers::DeviceCountSetting();
    const bool single_copy = drivers::IntegerSetting("TENON_HOST_SINGLE_COPY", 0, 1).value_or(1);
    *context = new TenonContext{core, *device_count, single_copy};
  });
}

void Close(TenonCommunicator* comm) {
  // A forked child has none of its threads, and must not speak for its parent.
  if (comm->shared->inherited()) return;
  comm->shared->Close();
  delete comm;
}

TenonStatus Stop(TenonContext* context) {
  for (TenonCommunicator* comm : context->communicators) Close(comm);
  delete context;
  return TENON_OK;
}

void DeviceInfo(TenonContext* context, int32_t device, TenonDeviceInfo* info) {
  CheckDevice(context, device);
  std::snprintf(info->name, sizeof(info->name), "Host CPU");
  info->flags = TENON_DEVICE_HOST_ADDRESSABLE;
  info->total_memory = context->heap.total();
  info->alignment = 64;
  info->compute_units = context->core->thread_count();
}

void FreeMemory(TenonContext* context, int32_t device, uint64_t* bytes) {
  CheckDevice(context, device);
  *bytes = context->heap.Free();
}

void Allocate(TenonContext* context, int32_t device, uint64_t bytes, TenonMemory** memory,
              void** address) {
  CheckDevice(context, device);
  *address = context->heap.Allocate(bytes);
  *memory = static_cast<TenonMemory*>(*address);
}

void Release(TenonContext* context, int32_t, TenonMemory* memory) { context->heap.Release(memory); }

void Copy(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
          const TenonBuffer* from, uint64_t bytes) {
  launch->stream->Drain(context->core);
  if (bytes == 0) return;
  ParallelFor(context->core, bytes, kBytesPerTask, [&](int64_t begin, int64_t end) {
    std::memcpy(static_cast<char*>(to->address) + begin, static_cast<char*>(from->address) + begin,
                end - begin);
  });
}

void CopyPitched(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
                 uint64_t to_pitch, const TenonBuffer* from, uint64_t from_pitch,
                 uint64_t row_bytes, uint64_t rows) {
  launch->stream->Drain(context->core);
  if (row_bytes == 0) return;
  ParallelFor(context->core, rows, 1 + kBytesPerTask / row_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      std::memcpy(static_cast<char*>(to->address) + row * to_pitch,
                  static_cast<char*>(from->address) + row * from_pitch, row_bytes);
    }
  });
}

void StreamCreate(TenonContext* context, int32_t device, int32_t, TenonStream** stream,
                  uintptr_t* native) {
  CheckDevice(context, device);
  *stream = new TenonStream;
  *native = reinterpret_cast<uintptr_t>(*stream);
}

void StreamDestroy(TenonContext*, TenonStream* stream) { delete stream; }

TenonStatus StreamWait(TenonContext* context, TenonStream* stream, int64_t timeout_ns) {
  return stream->idle() || stream->Wait(context->core, timeout_ns) ? TENON_OK : TENON_PENDING;
}

void StreamWaitEvent(TenonContext*, TenonStream* stream, TenonEvent* event) {
  stream->Add(event->Pending());
}

void EventCreate(TenonContext* context, int32_t device, int32_t timed, TenonEvent** event) {
  CheckDevice(context, device);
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

TenonStatus MatmulKernel(TenonContext* context, const TenonLaunch* launch,
                         const TenonMatmul* call) {
  return Matmul(context->core, context->primitives, launch, *call);
}

template <auto layer, typename Call>
TenonStatus RunLayer(TenonContext* context, const TenonLaunch* launch, const Call* call) {
  return layer(context->core, launch, *call);
}

TenonStatus MaxPoolKernel(TenonContext* context, const TenonLaunch* launch,
                          const TenonArgument* const* arguments, int32_t /*count*/) {
  return MaxPool(context->core, launch, arguments);
}

void Create(TenonContext* context, const TenonGroup* group, TenonCommunicator** comm,
            uint64_t* features) {
  *comm = new TenonCommunicator{
      std::make_shared<Communicator>(context->core, *group, context->single_copy)};
  *features = TENON_HAS_AVG | TENON_HAS_PREMUL_SUM | TENON_HAS_BITWISE | TENON_HAS_TAGS |
              TENON_HAS_ANY_SOURCE | TENON_HAS_INT16 | TENON_CHECKS_CALLS;
  const std::lock_guard lock(context->mutex);
  context->communicators.insert(*comm);
}

void Destroy(TenonContext* context, TenonCommunicator* comm) {
  {
    const std::lock_guard lock(context->mutex);
    context->communicators.erase(comm);
  }
  Close(comm);
}

void Abort(TenonContext*, TenonCommunicator* comm, const char* reason) {
  std::shared_ptr(comm->shared)->Abort(reason);
}

void Query(TenonContext*, TenonCommunicator* comm) { comm->shared->ThrowIfFailed(); }

template <Collective::Kind kind>
void RunCollective(TenonContext*, TenonCommunicator* comm, const TenonLaunch* launch,
                   const TenonCollective* call) {
  std::shared_ptr(comm->shared)->Submit(kind, *launch, *call);
}

void RunExchange(TenonContext*, TenonCommunicator* comm, const TenonLaunch* launch,
                 const TenonExchange* call) {
  std::shared_ptr(comm->shared)->Submit(*launch, *call);
}

constexpr TenonRuntime kRuntime = {
    .size = sizeof(TenonRuntime),
    .start = Start,
    .stop = Stop,
    .device_info = kEntry<DeviceInfo>,
    .free_memory = kEntry<FreeMemory>,
    .allocate = kEntry<Allocate>,
    .release = kEntry<Release>,
    .copy = kEntry<Copy>,
    .copy_pitched = kEntry<CopyPitched>,
    .stream_create = kEntry<StreamCreate>,
    .stream_destroy = kEntry<StreamDestroy>,
    .stream_wait = kEntry<StreamWait>,
    .stream_wait_event = kEntry<StreamWaitEvent>,
    .event_create = kEntry<EventCreate>,
    .event_destroy = kEntry<EventDestroy>,
    .event_record = kEntry<EventRecord>,
    .event_wait = kEntry<EventWait>,
    .event_elapsed = kEntry<EventElapsed>,
};

constexpr TenonNamedKernel kMaxPool = {sizeof(TenonNamedKernel), kMaxPoolSchema,
                                       kEntry<MaxPoolKernel>};
constexpr const TenonNamedKernel* kNamed[] = {&kMaxPool, nullptr};

constexpr TenonKernels kKernels = {
    .size = sizeof(TenonKernels),
    .named = kNamed,
    .matmul = kEntry<MatmulKernel>,
    .norm = kEntry<RunLayer<Norm, TenonNorm>>,
    .norm_backward = kEntry<RunLayer<NormBackward, TenonNorm>>,
    .attention = kEntry<RunLayer<Attention, TenonAttention>>,
    .attention_backward = kEntry<RunLayer<AttentionBackward, TenonAttention>>,
};

constexpr TenonCollectives kCollectives = {
    .size = sizeof(TenonCollectives),
    .create = kEntry<Create>,
    .destroy = kEntry<Destroy>,
    .abort = kEntry<Abort>,
    .query = kEntry<Query>,
    .all_reduce = kEntry<RunCollective<Collective::kAllReduce>>,
    .all_gather = kEntry<RunCollective<Collective::kAllGather>>,
    .reduce_scatter = kEntry<RunCollective<Collective::kReduceScatter>>,
    .broadcast = kEntry<RunCollective<Collective::kBroadcast>>,
    .exchange = kEntry<RunExchange>,
    .all_to_all = kEntry<RunCollective<Collective::kAllToAll>>,
};

constexpr TenonDriver kDriver = {
    .size = sizeof(TenonDriver),
    .abi_major = TENON_ABI_MAJOR,
    .abi_minor = TENON_ABI_MINOR,
    .name = "host",
    .version = "0.1.0",
    .runtime = &kRuntime,
    .kernels = &kKernels,
    .collectives = &kCollectives,
};

}  // namespace
}  // namespace tenon::host

const TenonDriver* tenon_driver() { return &tenon::host::kDriver; }
