#include <cstdio>

#include "drivers/sim/runtime/context.h"
#include "drivers/sim/runtime/runtime.h"

namespace tenon::sim {

void DeviceInfo(TenonContext* context, int32_t device, TenonDeviceInfo* info) {
  context->CheckDevice(device);
  std::snprintf(info->name, sizeof(info->name), "Tenon simulated device %d", device);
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

}  // namespace tenon::sim
