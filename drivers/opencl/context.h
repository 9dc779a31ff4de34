// The driver's state, and what its files offer each other.
#ifndef TENON_DRIVERS_OPENCL_CONTEXT_H_
#define TENON_DRIVERS_OPENCL_CONTEXT_H_

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "drivers/common/settings.h"
#include "drivers/opencl/api.h"
#include "tenon/ext/compile.h"

namespace tenon::opencl {

using Command = std::shared_ptr<_cl_event>;

struct Device {
  // Every number that OpenCL gives fits, on a little-endian host.
  uint64_t Get(cl_device_info what) const { return Info<uint64_t>(CL(clGetDeviceInfo), id, what); }
  std::string String(cl_device_info what) const { return Text(CL(clGetDeviceInfo), id, what); }

  cl_device_id id;
  bool float64;
  int32_t group_size, vector_width;
  std::string identity, prelude, options;
};

inline cl_mem Buffer(TenonMemory* memory) { return reinterpret_cast<cl_mem>(memory); }

template <typename Handle>
void Delete(TenonContext*, Handle* handle) {
  RefuseForkedChild();
  delete handle;
}

// Has `add` queue some work and give the event of its last command, and starts that work.
Command Enqueue(TenonContext* context, TenonStream* stream, const char* label,
                const std::function<void(cl_command_queue, cl_event*)>& add);
Device Describe(cl_device_id id);
TenonRuntime WithMemory(TenonRuntime runtime);
TenonRuntime WithStreams(TenonRuntime runtime);
const TenonKernels* BlasKernels();  // Null without CLBlast.
extern const TenonCompiler kCompiler;

}  // namespace tenon::opencl

struct TenonContext {
  const TenonCore* core;
  std::vector<tenon::opencl::Device> devices;  // One that the user lists twice is here twice.
  cl_context cl;     // One for all devices, since a queue waits only for its own context's events.
  std::mutex mutex;  // For all that follows.
  std::map<cl_device_id, uint64_t> allocated;
  // Each stream's commands that have not been seen to end, with their labels.
  std::map<TenonStream*, std::deque<std::pair<tenon::opencl::Command, std::string>>> pending;
  std::string failure;  // The first. It persists, since OpenCL then promises nothing more.
};

#endif  // TENON_DRIVERS_OPENCL_CONTEXT_H_
