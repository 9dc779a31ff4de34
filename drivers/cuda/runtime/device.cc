#include "drivers/cuda/runtime/device.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "drivers/cuda/runtime/context.h"
#include "drivers/cuda/runtime/runtime.h"

namespace tenon::cuda {
namespace {

constexpr int kOldestMajor = 8;
// cuBLASLt wants its workspace at a multiple of 256 bytes, which is also what cudaMalloc promises.
constexpr uint64_t kAlignment = 256;
// Asking for the true range would make a context on every device. CUDA clamps what is beyond it.
constexpr int32_t kHighestPriority = -3;

// cudaGetDevice answers 0 on a thread that has chosen no device, and going "back" there would give
// every rank a context on GPU 0. Only NVIDIA's driver library can tell the two apart.
bool ThreadHasContext() {
  static const auto current = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return reinterpret_cast<int (*)(void**)>(library != nullptr ? dlsym(library, "cuCtxGetCurrent")
                                                                : nullptr);
  }();
  void* context = nullptr;
  return current == nullptr || (current(&context) == 0 && context != nullptr);
}

std::string VersionText(int version) {
  return drivers::Join(version / 1000, ".", version % 1000 / 10);
}

[[noreturn]] void Explain(cudaError_t result) {
  int supported = 0;
  if (cudaDriverGetVersion(&supported) != cudaSuccess) supported = 0;
  const char* otherwise = ", or set TENON_DRIVER=host to train on the CPU";
  if (result == cudaErrorNoDevice) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    throw Error(
        TENON_FAILED, "the NVIDIA driver is installed, but sees no GPU",
        visible != nullptr ? drivers::Join(" with CUDA_VISIBLE_DEVICES=\"", visible, "\"") : "",
        ". Check that nvidia-smi lists one and that this process may use it", otherwise);
  }
  if (result == cudaErrorStubLibrary) {
    throw Error(TENON_FAILED,
                "the libcuda.so.1 that was found is the toolkit's stub, and no NVIDIA driver. Take "
                "the toolkit's stubs folder out of LD_LIBRARY_PATH",
                otherwise);
  }
  if (result == cudaErrorInsufficientDriver && supported == 0) {
    throw Error(TENON_FAILED,
                "no NVIDIA driver is installed (there is no usable libcuda.so.1), so there is no "
                "GPU. Install the driver, or give the container its GPUs",
                otherwise);
  }
  if (result == cudaErrorInsufficientDriver) {
    throw Error(TENON_FAILED, "the NVIDIA driver supports CUDA ", VersionText(supported),
                ", and Tenon was built with CUDA ", VersionText(CUDART_VERSION),
                ". Update the driver, or build Tenon with an older toolkit");
  }
  throw Error(TENON_FAILED, "CUDA cannot start: ", cudaGetErrorString(result), " (",
              cudaGetErrorName(result), "). Check that nvidia-smi works", otherwise);
}

}  // namespace

void Check(cudaError_t result, const char* what) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // Otherwise a library that shares the runtime takes the failure for its own.
  throw Error(result == cudaErrorMemoryAllocation ? TENON_OUT_OF_MEMORY : TENON_FAILED, what, ": ",
              cudaGetErrorString(result), " (", cudaGetErrorName(result), ")",
              result == cudaErrorInitializationError
                  ? ". CUDA does not survive a fork: start processes with the 'spawn' method"
                  : "");
}

DeviceScope::DeviceScope(int gpu) {
  int current = 0;
  TENON_CUDA(cudaGetDevice, &current);
  if (current != gpu && ThreadHasContext()) previous_ = current;
  // Also when it is the same: a new thread has no context until then, and the libraries need one.
  TENON_CUDA(cudaSetDevice, gpu);
}

DeviceScope::~DeviceScope() {
  // Only a broken context fails here, and the next call on it says so.
  if (previous_ >= 0 && cudaSetDevice(previous_) != cudaSuccess) cudaGetLastError();
}

int CountGpus() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result != cudaSuccess || count == 0) {
    cudaGetLastError();
    Explain(result == cudaSuccess ? cudaErrorNoDevice : result);
  }
  for (int gpu = 0; gpu < count; ++gpu) {
    int major = 0;
    TENON_CUDA(cudaDeviceGetAttribute, &major, cudaDevAttrComputeCapabilityMajor, gpu);
    if (major < kOldestMajor) {
      throw Error(TENON_FAILED, "GPU ", gpu, " has compute capability ", major, ".x, and ",
                  kOldestMajor, ".0 or newer is needed. Hide it with CUDA_VISIBLE_DEVICES");
    }
  }
  return count;
}

void DeviceInfo(TenonContext* context, int32_t device, TenonDeviceInfo* info) {
  const cudaDeviceProp& properties = context->DeviceAt(device).properties;
  std::snprintf(info->name, sizeof(info->name), "%.127s", properties.name);
  info->total_memory = properties.totalGlobalMem;
  info->alignment = kAlignment;
  info->highest_priority = properties.streamPrioritiesSupported != 0 ? kHighestPriority : 0;
  info->compute_units = properties.multiProcessorCount;
}

void FreeMemory(TenonContext* context, int32_t device, uint64_t* bytes) {
  const DeviceScope scope(context->DeviceAt(device).gpu);
  size_t total = 0;
  TENON_CUDA(cudaMemGetInfo, bytes, &total);
}

}  // namespace tenon::cuda
