// The compile extension: Tenon's kernels as OpenCL C.
#include <bit>

#include "drivers/common/settings.h"
#include "drivers/opencl/context.h"

struct TenonProgram {
  std::shared_ptr<_cl_kernel> kernel;
  std::mutex arguments;  // They are the kernel's state until it is queued.
};

namespace tenon::opencl {
namespace {

constexpr char kPrelude[] = R"(
#define TENON_KERNEL __kernel __attribute__((reqd_work_group_size(TENON_GROUP_SIZE, 1, 1)))
#define TENON_FUNCTION static inline __attribute__((always_inline))
#define TENON_GLOBAL __global
#define TENON_SHARED __local
#define TENON_ITEM ((int)get_local_id(0))
#define TENON_GROUP ((int)get_group_id(0))
#define TENON_BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
)";

void Target(TenonContext* context, int32_t index, TenonTarget* target) {
  const Device& device = context->devices.at(index);
  *target = device.target;
  target->identity = device.identity.c_str();
  target->prelude = device.prelude.c_str();
}

std::shared_ptr<_cl_program> Build(const Device& device, cl_program made) {
  std::shared_ptr<_cl_program> program(made, CL(clReleaseProgram));
  const cl_int status =
      CL(clBuildProgram)(made, 1, &device.id, device.options.c_str(), nullptr, nullptr);
  if (status == CL_SUCCESS) return program;
  throw Error(TENON_FAILED, "clBuildProgram failed with OpenCL error ", status, ":\n",
              Info(CL(clGetProgramBuildInfo), made, device.id, CL_PROGRAM_BUILD_LOG));
}

void Compile(TenonContext* context, int32_t device, const char* source,
             void (*emit)(void*, const void*, size_t), void* sink) {
  const auto program = Build(context->devices.at(device),
                             CL_MAKE(clCreateProgramWithSource, context->cl, 1, &source, nullptr));
  // There is a place for each of the context's devices, and all but one are empty.
  std::vector<size_t> sizes(context->devices.size());
  std::vector<char*> places(sizes.size());
  CL_CALL(clGetProgramInfo, program.get(), CL_PROGRAM_BINARY_SIZES, sizes.size() * sizeof(size_t),
          sizes.data(), nullptr);
  const auto size = std::ranges::max_element(sizes);
  std::string binary(*size, '\0');
  places[size - sizes.begin()] = binary.data();
  CL_CALL(clGetProgramInfo, program.get(), CL_PROGRAM_BINARIES, places.size() * sizeof(char*),
          places.data(), nullptr);
  emit(sink, binary.data(), binary.size());
}

void Load(TenonContext* context, int32_t index, const void* binary, size_t bytes,
          TenonProgram** loaded) {
  const Device& device = context->devices.at(index);
  const auto* data = static_cast<const unsigned char*>(binary);
  const auto program = Build(device, CL_MAKE(clCreateProgramWithBinary, context->cl, 1, &device.id,
                                             &bytes, &data, nullptr));
  *loaded =
      new TenonProgram{{CL_MAKE(clCreateKernel, program.get(), "tenon_main"), CL(clReleaseKernel)}};
}

void Launch(TenonContext* context, const TenonLaunch* launch, const TenonDispatch* dispatch) {
  Enqueue(context, launch->stream, launch->label,
          [dispatch](cl_command_queue queue, cl_event* done) {
            const std::lock_guard lock(dispatch->program->arguments);
            cl_kernel kernel = dispatch->program->kernel.get();
            const int32_t count = dispatch->memory_count;
            for (int32_t i = 0; i < count; ++i) {
              CL_CALL(clSetKernelArg, kernel, i, sizeof(cl_mem), &dispatch->memories[i]);
            }
            CL_CALL(clSetKernelArg, kernel, count, dispatch->word_count * sizeof(int64_t),
                    dispatch->words);
            const size_t group = dispatch->group_size, items = group * dispatch->group_count;
            CL_CALL(clEnqueueNDRangeKernel, queue, kernel, 1, nullptr, &items, &group, 0, nullptr,
                    done);
          });
}

void Unload(TenonContext*, TenonProgram* program) {
  RefuseForkedChild();
  delete program;
}

}  // namespace

void DescribeTarget(Device& device) {
  const bool cpu = (device.Get<cl_device_type>(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU) != 0;
  const auto most =
      std::bit_floor(std::min<size_t>(device.Get<size_t>(CL_DEVICE_MAX_WORK_GROUP_SIZE), 1024));
  const size_t group = drivers::IntegerSetting("TENON_OPENCL_GROUP_SIZE", 1, most)
                           .value_or(cpu ? 1 : std::min<size_t>(most, 256));
  if (!std::has_single_bit(group)) {
    throw Error(TENON_INVALID, "TENON_OPENCL_GROUP_SIZE must be a power of two, but it is ", group);
  }
  const bool float64 = drivers::IntegerSetting("TENON_OPENCL_FLOAT64", 0, 1) != 0 &&
                       device.Get(CL_DEVICE_EXTENSIONS).find("cl_khr_fp64") != std::string::npos;
  const bool exact = (device.Get<cl_device_fp_config>(CL_DEVICE_SINGLE_FP_CONFIG) &
                      CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0;
  const auto width = device.Get<cl_int>(CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT);
  device.prelude = Join(float64 ? "#pragma OPENCL EXTENSION cl_khr_fp64 : enable" : "", kPrelude);
  device.options = Join("-cl-std=CL1.2 -w", exact ? " -cl-fp32-correctly-rounded-divide-sqrt" : "");
  device.identity = Join(device.Get(CL_DEVICE_NAME), "; ", device.Get(CL_DEVICE_VERSION), "; ",
                         device.Get(CL_DRIVER_VERSION), "; ", device.options);
  device.target = {.size = sizeof(TenonTarget),
                   .flags = float64 ? uint64_t{TENON_TARGET_FLOAT64} : 0,
                   .shared_bytes = device.Get<cl_ulong>(CL_DEVICE_LOCAL_MEM_SIZE),
                   .argument_bytes = device.Get<size_t>(CL_DEVICE_MAX_PARAMETER_SIZE),
                   .group_size = static_cast<int32_t>(group),
                   .vector_width = cpu && group == 1 ? width : 1};
}

const TenonCompiler kCompiler = {{sizeof(TenonCompiler), TENON_EXT_COMPILE, 1},
                                 Guard<Target>,
                                 Guard<Compile>,
                                 Guard<Load>,
                                 Guard<Launch>,
                                 Guard<Unload>};

}  // namespace tenon::opencl
