// In place of NVIDIA's driver, which cuDNN wants even to plan for a GPU that is absent. It loads
// any kernel, and runs none.
namespace {

constexpr int kSuccess = 0, kNoDevice = 100;

int Made(void** handle) {
  *handle = static_cast<void*>(handle);
  return kSuccess;
}

}  // namespace

#define ANSWER(function, result) \
  int function() { return result; }

extern "C" {
int cuLibraryLoadData(void** library) { return Made(library); }
int cuLibraryGetKernel(void** kernel) { return Made(kernel); }
ANSWER(cuLibraryUnload, kSuccess)
ANSWER(cuKernelSetAttribute, kSuccess)
ANSWER(cuKernelGetAttribute, kSuccess)
ANSWER(cuCtxGetCurrent, kNoDevice)
ANSWER(cuCtxGetLimit, kNoDevice)
ANSWER(cuCtxPopCurrent, kNoDevice)
ANSWER(cuCtxPushCurrent, kNoDevice)
ANSWER(cuDeviceGet, kSuccess)
ANSWER(cuDeviceGetCount, kSuccess)
ANSWER(cuDriverGetVersion, kNoDevice)
ANSWER(cuGetErrorName, kNoDevice)
ANSWER(cuGetErrorString, kNoDevice)
ANSWER(cuLaunchCooperativeKernel, kNoDevice)
ANSWER(cuLaunchKernel, kNoDevice)
ANSWER(cuLaunchKernelEx, kNoDevice)
ANSWER(cuLibraryLoadFromFile, kNoDevice)
ANSWER(cuLinkAddData, kNoDevice)
ANSWER(cuLinkComplete, kNoDevice)
ANSWER(cuLinkCreate, kNoDevice)
ANSWER(cuLinkDestroy, kNoDevice)
ANSWER(cuOccupancyMaxPotentialClusterSize, kNoDevice)
ANSWER(cuStreamGetCtx, kNoDevice)
}
