// Level 1 on the CUDA runtime.
#include <algorithm>
#include <cstdio>

#include "drivers/common/settings.h"
#include "drivers/cuda/runtime/context.h"

namespace tenon::cuda {
namespace {

// cuBLASLt wants its workspace at a multiple of 256 bytes, which is also what cudaMalloc promises.
constexpr uint64_t kAlignment = 256;
// Asking for the true range would make a context on every device. CUDA clamps what is beyond it.
constexpr int32_t kHighestPriority = -3;
constexpr int32_t kMostDevices = 127;

TenonStatus Start(const TenonCore* core, TenonContext** context, int32_t* device_count) {
  return drivers::Guarded(core, [&] {
    const int gpus = CountGpus();
    *device_count = drivers::IntegerSetting("TENON_DEVICE_COUNT", 1, kMostDevices).value_or(gpus);
    auto made = std::make_unique<TenonContext>();
    made->core = core;
    for (int index = 0; index < *device_count; ++index) {
      Device& device = made->devices.emplace_back();
      device.gpu = index % gpus;
      TENON_CUDA(cudaGetDeviceProperties, &device.properties, device.gpu);
    }
    *context = made.release();
  });
}

void Stop(TenonContext& context) {
  const std::unique_ptr<TenonContext> owned(&context);
  context.groups.clear();
  for (Fault* page : context.fault_pages) {
    const DeviceScope scope(context.gpu_in_use);
    TENON_CUDA(cudaFreeHost, page);
  }
}

void DeviceInfo(TenonContext& context, int32_t device, TenonDeviceInfo* info) {
  const cudaDeviceProp& properties = context.DeviceAt(device).properties;
  std::snprintf(info->name, sizeof(info->name), "%.127s", properties.name);
  info->total_memory = properties.totalGlobalMem;
  info->alignment = kAlignment;
  info->highest_priority = properties.streamPrioritiesSupported != 0 ? kHighestPriority : 0;
  info->compute_units = properties.multiProcessorCount;
}

void FreeMemory(TenonContext& context, int32_t device, uint64_t* bytes) {
  const DeviceScope scope(context.DeviceAt(device).gpu);
  size_t total = 0;
  TENON_CUDA(cudaMemGetInfo, bytes, &total);
}

void Allocate(TenonContext& context, int32_t device, uint64_t bytes, TenonMemory** memory,
              void** address) {
  if (const uint64_t total = context.DeviceAt(device).properties.totalGlobalMem; bytes > total) {
    throw Error(TENON_OUT_OF_MEMORY, bytes, " bytes are more than the GPU's ", total);
  }
  const DeviceScope scope(context.DeviceAt(device).gpu);
  TENON_CUDA(cudaMalloc, address, std::max<uint64_t>(bytes, 1));  // No handle may be null.
  *memory = static_cast<TenonMemory*>(*address);
  context.gpu_in_use = context.DeviceAt(device).gpu;
}

void Release(TenonContext& context, int32_t device, TenonMemory* memory) {
  const DeviceScope scope(context.DeviceAt(device).gpu);
  TENON_CUDA(cudaFree, memory);
}

void AllocatePinned(TenonContext& context, uint64_t bytes, void** address) {
  const DeviceScope scope(context.gpu_in_use);
  TENON_CUDA(cudaHostAlloc, address, std::max<uint64_t>(bytes, 1), cudaHostAllocPortable);
}

void ReleasePinned(TenonContext& context, void* address) {
  const DeviceScope scope(context.gpu_in_use);
  TENON_CUDA(cudaFreeHost, address);
}

bool BetweenGpus(TenonContext& context, const TenonBuffer& a, const TenonBuffer& b) {
  return a.device != TENON_HOST_DEVICE && b.device != TENON_HOST_DEVICE &&
         context.DeviceAt(a.device).gpu != context.DeviceAt(b.device).gpu;
}

// Without direct access a peer copy still works, through the host.
void TryPeerAccess(Device& device, int peer) {
  const std::lock_guard lock(device.mutex);
  if (!device.peers_tried.insert(peer).second) return;
  int possible = 0;
  TENON_CUDA(cudaDeviceCanAccessPeer, &possible, device.gpu, peer);
  const cudaError_t result = possible != 0 ? cudaDeviceEnablePeerAccess(peer, 0) : cudaSuccess;
  if (result == cudaErrorPeerAccessAlreadyEnabled || result == cudaErrorTooManyPeers) {
    cudaGetLastError();
  } else {
    Check(result, "cudaDeviceEnablePeerAccess");
  }
}

void CopyBytes(TenonContext& context, const TenonLaunch* launch, const TenonBuffer* to,
               const TenonBuffer* from, uint64_t bytes) {
  if (bytes == 0) return;
  const DeviceScope scope(launch->stream->gpu);
  cudaStream_t stream = launch->stream->handle;
  if (BetweenGpus(context, *to, *from)) {
    const int to_gpu = context.DeviceAt(to->device).gpu,
              from_gpu = context.DeviceAt(from->device).gpu;
    TryPeerAccess(context.DeviceAt(launch->device),
                  to->device == launch->device ? from_gpu : to_gpu);
    TENON_CUDA(cudaMemcpyPeerAsync, to->address, to_gpu, from->address, from_gpu, bytes, stream);
  } else {
    TENON_CUDA(cudaMemcpyAsync, to->address, from->address, bytes, cudaMemcpyDefault, stream);
  }
}

TenonStatus CopyPitched(TenonContext& context, const TenonLaunch* launch, const TenonBuffer* to,
                        uint64_t to_pitch, const TenonBuffer* from, uint64_t from_pitch,
                        uint64_t row_bytes, uint64_t rows) {
  if (row_bytes == 0 || rows == 0) return TENON_OK;
  if (BetweenGpus(context, *to, *from) || std::min(to_pitch, from_pitch) < row_bytes ||
      std::max(to_pitch, from_pitch) > context.DeviceAt(launch->device).properties.memPitch) {
    return context.core->fail(TENON_DECLINED, "CUDA has no such pitched copy");
  }
  const DeviceScope scope(launch->stream->gpu);
  TENON_CUDA(cudaMemcpy2DAsync, to->address, to_pitch, from->address, from_pitch, row_bytes, rows,
             cudaMemcpyDefault, launch->stream->handle);
  return TENON_OK;
}

void StreamCreate(TenonContext& context, int32_t device, int32_t priority, TenonStream** stream,
                  uintptr_t* native) {
  const DeviceScope scope(context.DeviceAt(device).gpu);
  auto failures = std::make_shared<Failures>(context.NewFault());
  cudaStream_t handle = nullptr;
  TENON_CUDA(cudaStreamCreateWithPriority, &handle, cudaStreamNonBlocking, priority);
  *stream = new TenonStream{context.DeviceAt(device).gpu, handle, std::move(failures)};
  *native = reinterpret_cast<uintptr_t>(handle);
  context.gpu_in_use = context.DeviceAt(device).gpu;
}

void StreamDestroy(TenonContext&, TenonStream* stream) {
  const std::unique_ptr<TenonStream> owned(stream);
  const DeviceScope scope(stream->gpu);
  TENON_CUDA(cudaStreamDestroy, stream->handle);
}

template <typename Waitable>
TenonStatus Wait(TenonContext&, Waitable* waitable, int64_t timeout_ns) {
  const DeviceScope scope(waitable->gpu);
  return waitable->Wait(timeout_ns) ? TENON_OK : TENON_PENDING;
}

void StreamWaitEvent(TenonContext&, TenonStream* stream, TenonEvent* event) {
  const DeviceScope scope(stream->gpu);
  stream->Follow(*event);
}

void EventCreate(TenonContext& context, int32_t device, int32_t timed, TenonEvent** event) {
  const DeviceScope scope(context.DeviceAt(device).gpu);
  *event = new TenonEvent{context.DeviceAt(device).gpu,
                          NewEvent(timed != 0 ? cudaEventDefault : cudaEventDisableTiming)};
}

void EventDestroy(TenonContext&, TenonEvent* event) {
  const DeviceScope scope(event->gpu);
  delete event;
}

void EventRecord(TenonContext&, TenonEvent* event, TenonStream* stream) {
  const DeviceScope scope(stream->gpu);
  event->Record(*stream);
}

void EventElapsed(TenonContext&, TenonEvent* start, TenonEvent* end, double* milliseconds) {
  const DeviceScope scope(start->gpu);
  float elapsed = 0;
  TENON_CUDA(cudaEventElapsedTime, &elapsed, start->handle.get(), end->handle.get());
  *milliseconds = elapsed;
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
    .allocate_pinned = Guard<AllocatePinned>,
    .release_pinned = Guard<ReleasePinned>,
    .copy = Guard<CopyBytes>,
    .copy_pitched = Guard<CopyPitched>,
    .stream_create = Guard<StreamCreate>,
    .stream_destroy = Guard<StreamDestroy>,
    .stream_wait = Guard<Wait<TenonStream>>,
    .stream_wait_event = Guard<StreamWaitEvent>,
    .event_create = Guard<EventCreate>,
    .event_destroy = Guard<EventDestroy>,
    .event_record = Guard<EventRecord>,
    .event_wait = Guard<Wait<TenonEvent>>,
    .event_elapsed = Guard<EventElapsed>,
};

}  // namespace tenon::cuda
