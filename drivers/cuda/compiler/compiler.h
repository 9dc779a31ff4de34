// The compile extension, on NVRTC. The driver's own few kernels take the same way.
#ifndef TENON_DRIVERS_CUDA_COMPILER_COMPILER_H_
#define TENON_DRIVERS_CUDA_COMPILER_COMPILER_H_

#include <cuda_runtime_api.h>

#include <cstdint>
#include <string>

#include "drivers/cuda/runtime/context.h"
#include "tenon/ext/compile.h"

namespace tenon::cuda {

extern const TenonCompiler kCompiler;

// The threads of a group, which a source knows as TENON_GROUP_SIZE.
int GroupSize(const Device& device);
// `source` is CUDA C++ with no includes, and defines `TENON_KERNEL void tenon_main(one struct)`.
// It is compiled and loaded at the first call, which may wait for the GPU's running work. The
// device must be current.
const TenonProgram& OwnProgram(Device& device, const std::string& source);
// Queues at least `threads`, each of which has its number as the long TENON_THREAD.
void Launch(const TenonProgram& program, cudaStream_t stream, int64_t threads,
            const void* parameter);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COMPILER_COMPILER_H_
