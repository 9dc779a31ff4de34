// Level 1. Each function is an entry of TenonRuntime, and throws its failures.
#ifndef TENON_DRIVERS_CUDA_RUNTIME_RUNTIME_H_
#define TENON_DRIVERS_CUDA_RUNTIME_RUNTIME_H_

#include <cstdint>

#include "tenon/driver.h"

namespace tenon::cuda {

// device.cc
void DeviceInfo(TenonContext* context, int32_t device, TenonDeviceInfo* info);
void FreeMemory(TenonContext* context, int32_t device, uint64_t* bytes);

// memory.cc
void Allocate(TenonContext* context, int32_t device, uint64_t bytes, TenonMemory** memory,
              void** address);
void Release(TenonContext* context, int32_t device, TenonMemory* memory);
void AllocatePinned(TenonContext* context, uint64_t bytes, void** address);
void ReleasePinned(TenonContext* context, void* address);

// copy.cc
void CopyBytes(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
               const TenonBuffer* from, uint64_t bytes);
TenonStatus CopyPitched(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
                        uint64_t to_pitch, const TenonBuffer* from, uint64_t from_pitch,
                        uint64_t row_bytes, uint64_t rows);

// stream.cc
void StreamCreate(TenonContext* context, int32_t device, int32_t priority, TenonStream** stream,
                  uintptr_t* native);
void StreamDestroy(TenonContext*, TenonStream* stream);
TenonStatus StreamWait(TenonContext*, TenonStream* stream, int64_t timeout_ns);
void StreamWaitEvent(TenonContext*, TenonStream* stream, TenonEvent* event);

// event.cc
void EventCreate(TenonContext* context, int32_t device, int32_t timed, TenonEvent** event);
void EventDestroy(TenonContext*, TenonEvent* event);
void EventRecord(TenonContext*, TenonEvent* event, TenonStream* stream);
TenonStatus EventWait(TenonContext*, TenonEvent* event, int64_t timeout_ns);
void EventElapsed(TenonContext*, TenonEvent* start, TenonEvent* end, double* milliseconds);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_RUNTIME_RUNTIME_H_
