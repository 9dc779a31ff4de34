// The OpenCL driver: a runtime and a compiler, on which Tenon runs its portable kernels.

#include "drivers/opencl/context.h"

namespace tenon::opencl {
namespace {

TenonStatus Start(const TenonCore* core, TenonContext** context, int32_t* device_count) {
  return drivers::Guarded(core, [&] {
    // Otherwise PoCL generates each kernel's code again, at its first launch.
    setenv("POCL_WORK_GROUP_SPECIALIZATION", "0", /*replace=*/0);
    const std::vector<Device> devices = ChooseDevices();
    std::vector<cl_device_id> ids;
    for (const Device& device : devices) {
      if (std::ranges::count(ids, device.id) == 0) ids.push_back(device.id);
    }
    *context = new TenonContext{
        core, devices, CL_MAKE(clCreateContext, nullptr, ids.size(), ids.data(), nullptr, nullptr)};
    *device_count = static_cast<int32_t>(devices.size());
  });
}

void DeviceInfo(TenonContext* context, int32_t index, TenonDeviceInfo* info) {
  const Device& device = context->devices.at(index);
  device.Get(CL_DEVICE_NAME).copy(info->name, sizeof(info->name) - 1);
  info->total_memory = device.Get<cl_ulong>(CL_DEVICE_GLOBAL_MEM_SIZE);
  info->max_allocation = device.Get<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE);
  info->alignment = device.Get<cl_uint>(CL_DEVICE_MEM_BASE_ADDR_ALIGN) / 8;
  info->compute_units = device.Get<cl_int>(CL_DEVICE_MAX_COMPUTE_UNITS);
}

}  // namespace
}  // namespace tenon::opencl

const TenonDriver* tenon_driver() {
  using namespace tenon::opencl;
  static const TenonRuntime runtime = [] {
    TenonRuntime table = {sizeof(TenonRuntime), Start, Guard<Drain>, Guard<DeviceInfo>};
    AddMemory(table);
    AddStreams(table);
    return table;
  }();
  static const TenonExtension* const extensions[] = {&kCompiler.extension, nullptr};
  static const TenonDriver driver = {sizeof(TenonDriver),
                                     TENON_ABI_MAJOR,
                                     TENON_ABI_MINOR,
                                     "opencl",
                                     "1.0",
                                     &runtime,
                                     nullptr,
                                     nullptr,
                                     extensions,
                                     TENON_DRIVER_STARTS_LATE};
  return &driver;
}
