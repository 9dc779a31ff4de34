// OpenCL 1.2, through an ICD loader that is opened at run time.
#ifndef TENON_DRIVERS_OPENCL_API_H_
#define TENON_DRIVERS_OPENCL_API_H_

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <dlfcn.h>
#include <pthread.h>

#include "drivers/common/error.h"

// The loader's function of that name. It throws in a child that was forked after the start.
#define CL(name) (::tenon::opencl::Lookup<decltype(&(name))>([] { return #name; }))
// Calls that throw their failures: one that returns its status, and one that returns an object.
#define CL_CALL(name, ...) ::tenon::opencl::Check(CL(name)(__VA_ARGS__), #name)
#define CL_MAKE(name, ...) ::tenon::opencl::Make(CL(name), #name, __VA_ARGS__)

namespace tenon::opencl {

using drivers::Error, drivers::Guard, drivers::Join;

inline void RefuseForkedChild() {
  static bool forked = pthread_atfork(nullptr, nullptr, [] { forked = true; }) != 0;
  if (forked) throw Error(TENON_FAILED, "OpenCL does not survive a fork; use the 'spawn' method");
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

}  // namespace tenon::opencl

#endif  // TENON_DRIVERS_OPENCL_API_H_
