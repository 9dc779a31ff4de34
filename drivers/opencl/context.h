// What the driver's files share: its state, and OpenCL 1.2 through a loader opened at run time.
#ifndef TENON_DRIVERS_OPENCL_CONTEXT_H_
#define TENON_DRIVERS_OPENCL_CONTEXT_H_

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <shared_mutex>

#include "drivers/common/error.h"
#include "drivers/common/settings.h"
#include "tenon/ext/compile.h"

// The loader's function of that name. It throws in a child that was forked after the start.
#define CL(name) (::tenon::opencl::Lookup<decltype(&(name))>([] { return #name; }))
// Calls that throw their failures: one that returns its status, and one that returns an object.
#define CL_CALL(name, ...) ::tenon::opencl::Check(CL(name)(__VA_ARGS__), #name)
#define CL_MAKE(name, ...) ::tenon::opencl::Make(CL(name), #name, __VA_ARGS__)

namespace tenon::opencl {

using drivers::Error, drivers::Guard, drivers::Join, std::chrono_literals::operator""s;
using Command = std::shared_ptr<_cl_event>;

inline void RefuseForkedChild() {
  static bool forked = pthread_atfork(nullptr, nullptr, [] { forked = true; }) != 0;
  if (forked) throw Error(TENON_FAILED, "OpenCL does not survive a fork; use the 'spawn' method");
}

// Exit destroys the runtime's compiler, so it waits for those who hold this. Its handler is added
// again now and then, to run before the destructors that the runtime has added since.
inline auto HoldOffExit() {
  static auto& gate = *new std::shared_timed_mutex;
  static std::atomic<uint64_t> calls = 0;
  const auto shut = [] { [[maybe_unused]] static const bool once = gate.try_lock_for(30s); };
  if (std::has_single_bit(++calls)) std::atexit(shut);
  if (gate.try_lock_shared()) return std::shared_lock(gate, std::adopt_lock);
  throw Error(TENON_FAILED, "the process is exiting");
}

inline void* Symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW);
  return handle != nullptr ? dlsym(handle, name) : nullptr;
}

template <typename Function>
Function Lookup(auto name) {
  RefuseForkedChild();
  static void* const function = Symbol("libOpenCL.so.1", name());
  if (function != nullptr) return reinterpret_cast<Function>(function);
  throw Error(TENON_FAILED, "found no OpenCL loader (libOpenCL.so.1 with ", name(),
              "). Install ocl-icd-libopencl1 with apt, or ocl-icd from conda-forge");
}

inline void Check(cl_int code, const char* call = "a query") {
  if (code == CL_SUCCESS) return;
  const bool full = code == CL_MEM_OBJECT_ALLOCATION_FAILURE || code == CL_OUT_OF_HOST_MEMORY;
  throw Error(full ? TENON_OUT_OF_MEMORY : TENON_FAILED, call, " failed with OpenCL error ", code);
}

auto Make(auto function, const char* call, auto... arguments) {
  cl_int code = CL_SUCCESS;
  const auto made = function(arguments..., &code);
  Check(code, call);
  return made;
}

// The answer of one of the clGet*Info functions.
template <typename Value>
Value Info(auto query, auto... question) {
  Value value{};
  Check(query(question..., sizeof(Value), &value, nullptr));
  return value;
}

std::string Text(auto query, auto... question) {
  size_t bytes = 0;
  Check(query(question..., 0, nullptr, &bytes));
  std::string text(bytes, '\0');
  Check(query(question..., bytes, text.data(), nullptr));
  return text.substr(0, text.find('\0'));
}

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
