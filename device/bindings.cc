// What torch.tenon needs beyond torch's own device-generic bindings.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <tenon/ext/compile.h>
#include <torch/csrc/Generator.h>

#include <chrono>
#include <cstring>
#include <string>
#include <vector>

#include "device/autograd_threads.h"
#include "device/default_generators.h"
#include "device/driver/current_device.h"
#include "device/driver/visible_devices.h"
#include "device/generator.h"
#include "device/memory/allocator.h"
#include "device/memory/block_cache.h"
#include "device/memory/settings.h"
#include "device/memory/snapshot.h"
#include "device/python_interrupt.h"
#include "device/registration.h"
#include "sdk/extensions.h"

namespace tenon {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;

bool HasCompiler(const Driver& driver) {
  return FindExtension<TenonCompiler>(driver.extensions, TENON_EXT_COMPILE).has_value();
}

py::object DriverInfo() {
  const Driver* driver = FindDriver();
  if (driver == nullptr) return py::none();
  return py::dict("name"_a = driver->name, "version"_a = driver->version,
                  "path"_a = py::module_::import("os").attr("fsdecode")(py::bytes(driver->path)),
                  "abi"_a = py::make_tuple(TENON_ABI_MAJOR, driver->abi_minor),
                  "has_kernels"_a = driver->kernels.size != 0,
                  "has_compiler"_a = HasCompiler(*driver),
                  "has_collectives"_a = driver->collectives.create != nullptr);
}

// Whether a random fill may take a position for each element, where the CPU's kernels take one.
bool DrawsByElement() {
  const TenonKernels& kernels = UseDriver().kernels;
  for (const auto* named = kernels.named; named != nullptr && *named != nullptr; ++named) {
    if (std::strstr((*named)->schema, "Generator") != nullptr) return true;
  }
  return kernels.random != nullptr || HasCompiler(UseDriver());
}

py::dict DeviceProperties(c10::DeviceIndex device) {
  device = ResolveDevice(device);
  const TenonDeviceInfo& info = FindDriver()->devices[device];
  return py::dict("name"_a = std::string(info.name), "total_memory"_a = info.total_memory,
                  "multi_processor_count"_a = info.compute_units,
                  "max_allocation"_a = info.max_allocation, "alignment"_a = info.alignment,
                  "highest_stream_priority"_a = info.highest_priority,
                  "host_addressable"_a = (info.flags & TENON_DEVICE_HOST_ADDRESSABLE) != 0);
}

void WarnOfLateChange() {
  const std::optional<std::string> message = TakeLateChange();
  if (message && PyErr_WarnEx(PyExc_RuntimeWarning, message->c_str(), 1) != 0) {
    throw py::error_already_set();
  }
}

// As on CUDA, counting the devices leaves a script free to choose among them.
int CountDevices() {
  WarnOfLateChange();
  return !AwaitsStart() && ChoiceIsOpen() ? CountVisibleDevices() : DeviceCount();
}

}  // namespace

void BindDevice(py::module_ module) {
  module.def("autograd_has_started", AutogradHasStarted);
  module.def("await_autograd_threads", [] {
    const py::gil_scoped_release no_gil;
    // A forked child cannot reach the devices, but a pass on its CPU still starts their threads.
    AwaitAutogradThreads(InBadFork() ? std::vector<c10::DeviceIndex>() : DevicesInUse(),
                         std::chrono::seconds(2));
  });
  module.def("register", [](const std::string& driver_path, const std::string& refusal) {
    RegisterDevice(driver_path, refusal.empty() ? WhyMemorySettingsAreMalformed() : refusal);
    if (LoadedDriver() != nullptr) InterruptWaitsOnSignals();
  });
  module.def("watch_sigint", WatchSigint);
  module.def("driver_info", DriverInfo);
  module.def("driver_name", [] { return LoadedDriver() == nullptr ? "" : LoadedDriver()->name; });
  module.def("why_no_driver", [] { return WhyNoDriver(); });
  module.def("use_driver", [] { UseDriver(); });
  module.def("awaits_start", AwaitsStart);
  module.def("in_bad_fork", InBadFork);

  module.attr("MAX_DEVICES") = kMaxDevices;
  module.def("device_count", CountDevices);
  module.def("devices_are_chosen", [] { return !AwaitsStart() && !ChoiceIsOpen(); });
  module.def("describe_choice", DescribeChoice);
  module.def("warn_of_late_change", WarnOfLateChange);
  module.def("host_addressable",
             [] { return LoadedDriver() != nullptr && LoadedDriver()->host_addressable; });
  module.def("current_device", [] { return ResolveDevice(-1); });
  module.def("set_device", SetCurrentDevice);
  module.def("device_properties", DeviceProperties);

  module.def("current_stream",
             [](c10::DeviceIndex device) { return Stream::Current(device).id(); });
  module.def("stream_priority", [](c10::DeviceIndex device, c10::StreamId id) {
    return Stream(c10::Stream(c10::Stream::UNSAFE, {kTenon, device}, id)).priority();
  });

  module.def("elapsed_time", [](uintptr_t start, uintptr_t end) {
    c10::impl::VirtualGuardImpl guard(kTenon);
    return guard.elapsedTime(reinterpret_cast<void*>(start), reinterpret_cast<void*>(end), -1);
  });

  module.def("default_generator", [](c10::DeviceIndex device) {
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(DefaultGenerators().at(device)));
  });

  module.def("draws_by_element", DrawsByElement);
  module.def("draw_cpu_generator", [](const py::handle& generator) {
    const at::Generator source = THPGenerator_Unwrap(generator.ptr());
    return py::reinterpret_steal<py::object>(
        THPGenerator_Wrap(DrawCpuGenerator(source, source.device().index())));
  });

  module.def("memory_snapshot", MemorySnapshot);
  module.def("pinned_bytes", [] {
    const at::Stat held = at::getHostAllocator(kTenon)->get_stats().allocated_bytes;
    return py::dict("current"_a = held.current, "allocated"_a = held.allocated);
  });
  module.def("record_memory_history", RecordMemoryHistory);
  module.def("set_memory_fraction", [](c10::DeviceIndex device, double fraction) {
    WithCache(device, [&](BlockCache& cache) { cache.memory_fraction = fraction; });
  });
  module.def("memory_fraction", [](c10::DeviceIndex device) {
    double fraction = 1;
    WithCache(device, [&](const BlockCache& cache) { fraction = cache.memory_fraction; });
    return fraction;
  });
}

}  // namespace tenon
