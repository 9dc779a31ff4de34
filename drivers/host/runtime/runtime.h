// Level 1. Each function is the entry of that name in TenonRuntime, and throws its failures.
#ifndef TENON_DRIVERS_HOST_RUNTIME_RUNTIME_H_
#define TENON_DRIVERS_HOST_RUNTIME_RUNTIME_H_

#include <cstdint>

#include "tenon/driver.h"

namespace tenon::host {

// device.cc
void DeviceInfo(TenonContext* context, int32_t device, TenonDeviceInfo* info);
void FreeMemory(TenonContext* context, int32_t device, uint64_t* bytes);

// memory.cc
void Allocate(TenonContext* context, int32_t device, uint64_t bytes, TenonMemory** memory,
              void** address);
void Release(TenonContext* context, int32_t, TenonMemory* memory);

// copy.cc
void Copy(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
          const TenonBuffer* from, uint64_t bytes);
void CopyPitched(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
                 uint64_t to_pitch, const TenonBuffer* from, uint64_t from_pitch,
                 uint64_t row_bytes, uint64_t rows);

// stream.cc
void StreamCreate(TenonContext* context, int32_t device, int32_t, TenonStream** stream,
                  uintptr_t* native);
void StreamDestroy(TenonContext*, TenonStream* stream);
TenonStatus StreamWait(TenonContext* context, TenonStream* stream, int64_t timeout_ns);

// event.cc
void StreamWaitEvent(TenonContext*, TenonStream* stream, TenonEvent* event);
void EventCreate(TenonContext* context, int32_t device, int32_t timed, TenonEvent** event);
void EventDestroy(TenonContext*, TenonEvent* event);
void EventRecord(TenonContext*, TenonEvent* event, TenonStream* stream);
TenonStatus EventWait(TenonContext* context, TenonEvent* event, int64_t timeout_ns);
void EventElapsed(TenonContext*, TenonEvent* start, TenonEvent* end, double* milliseconds);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_RUNTIME_RUNTIME_H_
