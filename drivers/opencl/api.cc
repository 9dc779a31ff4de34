#include "drivers/opencl/api.h"

#include <dlfcn.h>
#include <pthread.h>

namespace tenon::opencl {

void* Symbol(const char* name) {
  void* loader = dlopen("libOpenCL.so.1", RTLD_NOW);
  if (void* symbol = loader != nullptr ? dlsym(loader, name) : nullptr) return symbol;
  throw Error(TENON_FAILED, "found no OpenCL loader (", dlerror(),
              "). Install ocl-icd-libopencl1 with apt, or ocl-icd from conda-forge");
}

void RefuseForkedChild() {
  static bool forked = pthread_atfork(nullptr, nullptr, [] { forked = true; }) != 0;
  if (forked) throw Error(TENON_FAILED, "OpenCL does not survive a fork; use the 'spawn' method");
}

void Check(cl_int status, const char* call) {
  if (status == CL_SUCCESS) return;
  const bool full = status <= CL_MEM_OBJECT_ALLOCATION_FAILURE && status >= CL_OUT_OF_HOST_MEMORY;
  throw Error(full ? TENON_OUT_OF_MEMORY : TENON_FAILED, call, " failed with OpenCL error ",
              status);
}

}  // namespace tenon::opencl
