#include "drivers/cuda/compiler/compiler.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "drivers/common/settings.h"
#include "drivers/cuda/compiler/nvrtc.h"
#include "drivers/cuda/runtime/loading.h"

struct TenonProgram {
  std::unique_ptr<CUlib_st, cudaError_t (*)(cudaLibrary_t)> library;
  const void* kernel;
  int group_size;
};

namespace tenon::cuda {
namespace {

using drivers::Join;

constexpr char kPrelude[] = R"(
#define TENON_KERNEL extern "C" __global__ __launch_bounds__(TENON_GROUP_SIZE)
#define TENON_FUNCTION static __device__ __forceinline__
#define TENON_GLOBAL
#define TENON_SHARED __shared__
#define TENON_ITEM ((int)threadIdx.x)
#define TENON_GROUP ((int)blockIdx.x)
#define TENON_BARRIER() __syncthreads()
#ifdef __CUDA_ARCH__
#define TENON_FROM_FLOAT16 tenon_from_float16
#define TENON_TO_FLOAT16 tenon_to_float16
#define TENON_TO_BFLOAT16 tenon_to_bfloat16
TENON_FUNCTION float tenon_from_float16(unsigned short code) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
  return value;
}
TENON_FUNCTION unsigned short tenon_to_float16(float value) {
  unsigned short code;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
  return code;
}
TENON_FUNCTION unsigned short tenon_to_bfloat16(float value) {
  unsigned short code;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(value));
  return code;
}
#endif
)";

Nvrtc NvrtcFor(const Device& device) {
  return Nvrtc(10 * device.properties.major + device.properties.minor);
}

std::unique_ptr<TenonProgram> Loaded(const Device& device, const std::string& binary) {
  const auto loading = LockForLoad(device.gpu);
  cudaLibrary_t library = nullptr;
  TENON_CUDA(cudaLibraryLoadData, &library, binary.c_str(), nullptr, nullptr, 0, nullptr, nullptr,
             0);
  std::unique_ptr<TenonProgram> program(
      new TenonProgram{{library, cudaLibraryUnload}, nullptr, GroupSize(device)});
  cudaKernel_t kernel = nullptr;
  TENON_CUDA(cudaLibraryGetKernel, &kernel, library, "tenon_main");
  program->kernel = kernel;
  // CUDA would otherwise put it on the GPU at its first launch, too late to refuse a bad binary.
  cudaFuncAttributes attributes;
  TENON_CUDA(cudaFuncGetAttributes, &attributes, program->kernel);
  return program;
}

void Target(TenonContext* context, int32_t index, TenonTarget* target) {
  Device& device = context->DeviceAt(index);
  const std::lock_guard lock(device.mutex);
  if (device.identity.empty()) device.identity = NvrtcFor(device).Identity();
  target->identity = device.identity.c_str();
  target->prelude = kPrelude;
  // This driver was released with no compiler, and a resumed run must draw what it would have.
  const bool on_gpu = drivers::IntegerSetting("TENON_CUDA_DRAW_ON_GPU", 0, 1).value_or(0) != 0;
  target->flags = TENON_TARGET_FLOAT64 | (on_gpu ? 0 : TENON_TARGET_KEEPS_DRAWS);
  target->shared_bytes = device.properties.sharedMemPerBlock;
  target->argument_bytes = 4096;
  target->group_size = GroupSize(device);
  target->vector_width = 1;
}

void Compile(TenonContext* context, int32_t index, const char* source,
             void (*emit)(void*, const void*, size_t), void* sink) {
  const std::string binary = NvrtcFor(context->DeviceAt(index)).Compile(source);
  emit(sink, binary.data(), binary.size());
}

void Load(TenonContext* context, int32_t index, const void* binary, size_t bytes,
          TenonProgram** program) {
  const Device& device = context->DeviceAt(index);
  const DeviceScope scope(device.gpu);
  *program = Loaded(device, {static_cast<const char*>(binary), bytes}).release();
}

void Dispatch(TenonContext*, const TenonLaunch* launch, const TenonDispatch* dispatch) {
  // A memory's handle is its address.
  std::vector<const void*> parameters(dispatch->memory_count + 1, dispatch->words);
  for (int32_t i = 0; i < dispatch->memory_count; ++i) {
    parameters[i] = static_cast<const void*>(dispatch->memories + i);
  }
  const DeviceScope scope(launch->stream->gpu);
  TENON_CUDA(cudaLaunchKernel, dispatch->program->kernel, dim3(dispatch->group_count),
             dim3(dispatch->group_size), const_cast<void**>(parameters.data()), 0,
             launch->stream->handle);
}

void Unload(TenonContext*, TenonProgram* program) { delete program; }

}  // namespace

const TenonCompiler kCompiler = {.extension = {sizeof(TenonCompiler), TENON_EXT_COMPILE, 1},
                                 .target = Guard<Target>,
                                 .compile = Guard<Compile>,
                                 .load = Guard<Load>,
                                 .launch = Guard<Dispatch>,
                                 .unload = Guard<Unload>};

int GroupSize(const Device& device) { return std::min(device.properties.maxThreadsPerBlock, 256); }

const TenonProgram& OwnProgram(Device& device, const std::string& source) {
  std::unique_lock lock(device.mutex);
  if (const auto known = device.programs.find(source); known != device.programs.end()) {
    return *known->second;
  }
  lock.unlock();
  std::shared_ptr<TenonProgram> program = Loaded(
      device,
      NvrtcFor(device).Compile(Join(
          "#define TENON_GROUP_SIZE ", GroupSize(device), kPrelude,
          "#define TENON_THREAD ((long)TENON_GROUP * TENON_GROUP_SIZE + TENON_ITEM)\n", source)));
  lock.lock();
  return *device.programs.try_emplace(source, program).first->second;
}

void Launch(const TenonProgram& program, cudaStream_t stream, int64_t threads,
            const void* parameter) {
  const int64_t groups = (threads + program.group_size - 1) / program.group_size;
  if (groups == 0) return;
  if (groups > INT32_MAX) throw Error(TENON_INVALID, "a launch cannot have ", threads, " threads");
  TENON_CUDA(cudaLaunchKernel, program.kernel, dim3(groups), dim3(program.group_size),
             const_cast<void**>(&parameter), 0, stream);
}

}  // namespace tenon::cuda
