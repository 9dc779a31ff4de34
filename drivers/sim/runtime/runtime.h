// Level 1. Each function is the entry of that name in TenonRuntime, and throws its failures.
#ifndef TENON_DRIVERS_SIM_RUNTIME_RUNTIME_H_
#define TENON_DRIVERS_SIM_RUNTIME_RUNTIME_H_

#include <cstdint>

#include "tenon/driver.h"

namespace tenon::sim {

inline constexpr uint64_t kAlignment = 256;
inline constexpr int kHighestPriority = -3;

// device.cc
void DeviceInfo(TenonContext* context, int32_t device, TenonDeviceInfo* info);
void FreeMemory(TenonContext* context, int32_t device, uint64_t* bytes);

// memory.cc
void Allocate(TenonContext* context, int32_t device, uint64_t bytes, TenonMemory** memory,
              void** address);
void Release(TenonContext* context, int32_t device, TenonMemory* handle);

// copy.cc
void CopyPitched(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
                 uint64_t to_pitch, const TenonBuffer* from, uint64_t from_pitch,
                 uint64_t row_bytes, uint64_t rows);
void Copy(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
          const TenonBuffer* from, uint64_t bytes);

// stream.cc
void StreamCreate(TenonContext* context, int32_t device, int32_t priority, TenonStream** stream,
                  uintptr_t* native);
void StreamDestroy(TenonContext* context, TenonStream* handle);
TenonStatus StreamWait(TenonContext* context, TenonStream* handle, int64_t timeout_ns);

// event.cc
void StreamWaitEvent(TenonContext* context, TenonStream* stream, TenonEvent* event);
void EventCreate(TenonContext* context, int32_t device, int32_t timed, TenonEvent** event);
void EventDestroy(TenonContext* context, TenonEvent* event);
void EventRecord(TenonContext* context, TenonEvent* handle, TenonStream* stream);
TenonStatus EventWait(TenonContext* context, TenonEvent* event, int64_t timeout_ns);
void EventElapsed(TenonContext* context, TenonEvent* start, TenonEvent* end, double* milliseconds);

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_RUNTIME_RUNTIME_H_
