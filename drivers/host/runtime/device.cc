#include <cstdio>

#include "drivers/host/runtime/context.h"
#include "drivers/host/runtime/runtime.h"

void TenonContext::CheckDevice(int32_t device) const {
  if (device < 0 || device >= device_count) {
    throw tenon::drivers::Error(TENON_INVALID, "there is no device ", device,
                                ": the host driver has ", device_count,
                                ", which TENON_DEVICE_COUNT sets");
  }
}

namespace tenon::host {

void DeviceInfo(TenonContext* context, int32_t device, TenonDeviceInfo* info) {
  context->CheckDevice(device);
  std::snprintf(info->name, sizeof(info->name), "Host CPU");
  info->flags = TENON_DEVICE_HOST_ADDRESSABLE;
  info->total_memory = context->heap.total();
  info->alignment = 64;
  info->compute_units = context->core->thread_count();
}

void FreeMemory(TenonContext* context, int32_t device, uint64_t* bytes) {
  context->CheckDevice(device);
  *bytes = context->heap.Free();
}

}  // namespace tenon::host
