// What torch.tenon needs beyond torch's own device-generic bindings.
#include "device/bindings.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <pybind11/stl.h>
#include <torch/csrc/Generator.h>

#include <chrono>
#include <cstring>
#include <string>
#include <vector>

#include "device/generator.h"
#include "device/memory/allocator.h"
#include "device/memory/block_cache.h"
#include "device/python_interrupt.h"
#include "device/registration.h"
#include "device/torch_compat.h"

namespace tenon {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;

// Plain strings, since the allocator drops origins without the GIL.
struct PythonStack : c10::GatheredContext {
  struct Frame {
    std::string file, function;
    int line;
  };
  std::vector<Frame> frames;
};

Origin GatherPythonStack() {
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return nullptr;
  const py::gil_scoped_acquire gil;
  auto stack = std::make_shared<PythonStack>();
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    const py::object code = frame.attr("f_code");
    stack->frames.push_back({py::str(code.attr("co_filename")), py::str(code.attr("co_name")),
                             PyFrame_GetLineNumber(reinterpret_cast<PyFrameObject*>(frame.ptr()))});
  }
  return stack;
}

py::list Frames(const Origin& origin) {
  py::list frames;
  if (origin == nullptr) return frames;
  for (const auto& frame : static_cast<const PythonStack&>(*origin).frames) {
    frames.append(
        py::dict("filename"_a = frame.file, "name"_a = frame.function, "line"_a = frame.line));
  }
  return frames;
}

py::dict DescribeSegment(const SegmentInfo& segment) {
  py::list blocks;
  size_t address = segment.address;
  for (const auto& block : segment.blocks) {
    const char* unallocated = block.active ? "active_pending_free" : "inactive";
    blocks.append(py::dict("address"_a = address, "size"_a = block.size,
                           "requested_size"_a = block.requested_size,
                           "state"_a = block.allocated ? "active_allocated" : unallocated,
                           "frames"_a = Frames(block.context_when_allocated)));
    address += block.size;
  }
  return py::dict("device"_a = int{segment.device}, "address"_a = segment.address,
                  "total_size"_a = segment.total_size, "allocated_size"_a = segment.allocated_size,
                  "active_size"_a = segment.active_size,
                  "requested_size"_a = segment.requested_size,
                  "stream"_a = reinterpret_cast<uintptr_t>(segment.stream),
                  "segment_type"_a = segment.is_large ? "large" : "small",
                  "segment_pool_id"_a = py::make_tuple(0, 0), "is_expandable"_a = false,
                  "frames"_a = py::list(), "blocks"_a = blocks);
}

// In the format of PyTorch's memory viewer.
py::dict MemorySnapshot() {
  py::list segments, traces;
  for (c10::DeviceIndex device = 0; device < DeviceCount(); ++device) {
    std::vector<SegmentInfo> held;
    std::deque<MemoryEvent> history;
    WithCache(device, [&](const BlockCache& cache) {
      held = cache.Snapshot();
      history = cache.history;
    });
    for (const SegmentInfo& segment : held) segments.append(DescribeSegment(segment));
    py::list trace;
    for (const MemoryEvent& event : history) {
      py::dict entry("action"_a = event.action, "size"_a = event.bytes, "stream"_a = event.stream,
                     "time_us"_a = event.time_us, "frames"_a = Frames(event.origin));
      entry[std::string_view(event.action) == "oom" ? "device_free" : "addr"] = event.address;
      trace.append(entry);
    }
    traces.append(trace);
  }
  return py::dict("segments"_a = segments, "device_traces"_a = traces);
}

void RecordMemoryHistory(bool stacks, size_t max_entries) {
  SetOriginGatherer(stacks ? GatherPythonStack : nullptr);
  for (c10::DeviceIndex device = 0; device < DeviceCount(); ++device) {
    WithCache(device, [&](BlockCache& cache) {
      cache.history_limit = max_entries;
      if (max_entries == 0) cache.history.clear();
    });
  }
}

py::object DriverInfo() {
  const Driver* driver = FindDriver();
  if (driver == nullptr) return py::none();
  return py::dict("name"_a = driver->name, "version"_a = driver->version, "path"_a = driver->path,
                  "abi"_a = py::make_tuple(TENON_ABI_MAJOR, driver->abi_minor),
                  "has_kernels"_a = driver->kernels.size != 0,
                  "has_collectives"_a = driver->collectives.create != nullptr);
}

// Whether a random fill may take a position for each element, where the CPU's kernels take one.
bool DrawsByElement() {
  const TenonKernels& kernels = UseDriver().kernels;
  for (const auto* named = kernels.named; named != nullptr && *named != nullptr; ++named) {
    if (std::strstr((*named)->schema, "Generator") != nullptr) return true;
  }
  return kernels.random != nullptr;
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
    RegisterDevice(driver_path, refusal);
    if (FindDriver() != nullptr) InterruptWaitsOnSignals();
  });
  module.def("watch_sigint", WatchSigint);
  module.def("driver_info", DriverInfo);
  module.def("why_no_driver", [] { return WhyNoDriver(); });
  module.def("use_driver", [] { UseDriver(); });
  module.def("in_bad_fork", InBadFork);

  module.def("device_count", DeviceCount);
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
    return py::reinterpret_steal<py::object>(THPGenerator_Wrap(DefaultGenerator(device)));
  });

  module.def("draws_by_element", DrawsByElement);
  module.def("draw_cpu_generator", [](const py::handle& generator) {
    const at::Generator source = THPGenerator_Unwrap(generator.ptr());
    return py::reinterpret_steal<py::object>(
        THPGenerator_Wrap(DrawCpuGenerator(source, source.device().index())));
  });

  module.def("memory_snapshot", MemorySnapshot);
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
