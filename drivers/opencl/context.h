// The driver's state, and what its files offer each other.
#ifndef TENON_DRIVERS_OPENCL_CONTEXT_H_
#define TENON_DRIVERS_OPENCL_CONTEXT_H_

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "drivers/opencl/api.h"
#include "tenon/ext/compile.h"

namespace tenon::opencl {

using Completion = std::shared_ptr<_cl_event>;

struct Device {
  template <typename Value = std::string>
  Value Get(cl_device_info name) const {
    return Info<Value>(CL(clGetDeviceInfo), id, name);
  }

  cl_device_id id;
  std::string identity, prelude, options;
  TenonTarget target;  // Without its strings.
};

}  // namespace tenon::opencl

struct TenonContext {
  const TenonCore* core;
  std::vector<tenon::opencl::Device> devices;  // One that the user lists twice is here twice.
  cl_context cl;     // One for all devices, since a queue waits only for its own context's events.
  std::mutex mutex;  // For all that follows.
  std::map<cl_device_id, uint64_t> allocated;
  // Each stream's commands that have not been seen to end, with their labels.
  std::map<TenonStream*, std::deque<std::pair<tenon::opencl::Completion, std::string>>> pending;
  std::string failure;  // The first. It persists, since OpenCL then promises nothing more.
};

namespace tenon::opencl {

inline cl_mem Buffer(TenonMemory* memory) { return reinterpret_cast<cl_mem>(memory); }

std::vector<Device> ChooseDevices();
void DescribeTarget(Device& device);
// Has `command` queue its work and give the event of the last of it, and starts that work.
Completion Enqueue(TenonContext* context, TenonStream* stream, const char* label,
                   const std::function<void(cl_command_queue, cl_event*)>& command);
// Waits for all streams, whether or not their work fails.
void Drain(TenonContext* context);

void AddMemory(TenonRuntime& runtime);
void AddStreams(TenonRuntime& runtime);
extern const TenonCompiler kCompiler;
const TenonKernels* BlasKernels();  // Null without CLBlast.

}  // namespace tenon::opencl

#endif  // TENON_DRIVERS_OPENCL_CONTEXT_H_
