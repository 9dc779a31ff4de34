// The compile extension: Tenon's kernels as OpenCL C.
#include "drivers/opencl/context.h"

struct TenonProgram {
  std::shared_ptr<_cl_kernel> kernel;
  std::mutex arguments;  // They are the kernel's state until it is queued.
};

namespace tenon::opencl {
namespace {

// A group of one needs no barrier, at which a CPU's compiler would cut the kernel's loops.
constexpr char kPrelude[] = R"(
#define TENON_KERNEL __kernel __attribute__((reqd_work_group_size(TENON_GROUP_SIZE, 1, 1)))
#define TENON_FUNCTION static inline __attribute__((always_inline))
#define TENON_GLOBAL __global
#define TENON_SHARED __local
#define TENON_ITEM (TENON_GROUP_SIZE > 1 ? (int)get_local_id(0) : 0)
#define TENON_GROUP ((int)get_group_id(0))
#define TENON_BARRIER() (TENON_GROUP_SIZE > 1 ? barrier(CLK_LOCAL_MEM_FENCE) : (void)0)
)";

// PoCL spends two thirds of a compilation on its header. These are all that Tenon needs of it.
constexpr char kBriefHeader[] = R"(
#pragma clang attribute push(__attribute__((overloadable)), apply_to = function)
#define TENON_MATH(T) T __attribute__((const)) acos(T), acosh(T), asin(T), asinh(T), atan(T), \
  atan2(T, T), atanh(T), cbrt(T), ceil(T), copysign(T, T), cos(T), cosh(T), erf(T), erfc(T), \
  exp(T), exp2(T), expm1(T), fabs(T), floor(T), fma(T, T, T), fmax(T, T), fmin(T, T), fmod(T, T), \
  hypot(T, T), ldexp(T, int), lgamma(T), log(T), log10(T), log1p(T), log2(T), nextafter(T, T), \
  pow(T, T), rint(T), round(T), sin(T), sinh(T), sqrt(T), tan(T), tanh(T), trunc(T); \
  int __attribute__((const)) isfinite(T), isinf(T), isnan(T), signbit(T);
TENON_MATH(float) TENON_MATH(double)
size_t __attribute__((const)) get_local_id(uint), get_group_id(uint);
void barrier(cl_mem_fence_flags);
#pragma clang attribute pop
)";

void Target(TenonContext* context, int32_t index, TenonTarget* target) {
  const Device& device = context->devices.at(index);
  target->identity = device.identity.c_str();
  target->prelude = device.prelude.c_str();
  target->flags = device.float64 ? TENON_TARGET_FLOAT64 : 0;
  target->shared_bytes = device.Get(CL_DEVICE_LOCAL_MEM_SIZE);
  target->argument_bytes = device.Get(CL_DEVICE_MAX_PARAMETER_SIZE);
  target->group_size = device.group_size;
  target->vector_width = device.vector_width;
}

// Gives null for a failure if `brief`, since the source may need the rest of the header.
std::shared_ptr<_cl_program> Build(const Device& device, cl_program made, bool brief = false) {
  std::shared_ptr<_cl_program> program(made, CL(clReleaseProgram));
  const std::string options = device.options + (brief ? " -D_OPENCL_H_" : "");
  const cl_int code = CL(clBuildProgram)(made, 1, &device.id, options.c_str(), nullptr, nullptr);
  if (code == CL_SUCCESS || brief) return code == CL_SUCCESS ? program : nullptr;
  throw Error(TENON_FAILED, "clBuildProgram failed with OpenCL error ", code, ":\n",
              Text(CL(clGetProgramBuildInfo), made, device.id, CL_PROGRAM_BUILD_LOG));
}

void Compile(TenonContext* context, int32_t index, const char* source,
             void (*emit)(void*, const void*, size_t), void* sink) {
  const Device& device = context->devices.at(index);
  const auto compiling = HoldOffExit();
  std::shared_ptr<_cl_program> program;
  for (bool brief = std::strstr(device.identity.c_str(), "PoCL"); !program; brief = false) {
    const char* parts[] = {brief ? kBriefHeader : "", source};
    cl_program made = CL_MAKE(clCreateProgramWithSource, context->cl, 2, parts, nullptr);
    program = Build(device, made, brief);
  }
  // There is a place for each of the context's devices, and all but one have no bytes.
  using Sizes = std::array<size_t, 128>;
  const auto sizes = Info<Sizes>(CL(clGetProgramInfo), program.get(), CL_PROGRAM_BINARY_SIZES);
  std::string binary(std::ranges::max(sizes), '\0');
  std::vector places(sizes.size(), binary.data());
  auto* list = static_cast<void*>(places.data());
  CL_CALL(clGetProgramInfo, program.get(), CL_PROGRAM_BINARIES, sizeof(Sizes), list, nullptr);
  emit(sink, binary.data(), binary.size());
}

void Load(TenonContext* context, int32_t index, const void* binary, size_t bytes,
          TenonProgram** loaded) {
  const Device& device = context->devices.at(index);
  const auto compiling = HoldOffExit();
  const auto* at = static_cast<const unsigned char*>(binary);
  auto* made = CL_MAKE(clCreateProgramWithBinary, context->cl, 1, &device.id, &bytes, &at, nullptr);
  cl_kernel kernel = CL_MAKE(clCreateKernel, Build(device, made).get(), "tenon_main");
  std::shared_ptr<_cl_kernel> owned(kernel, CL(clReleaseKernel));
  const auto most =  // A GPU that lacks the registers would otherwise fail at each launch.
      Info<int64_t>(CL(clGetKernelWorkGroupInfo), kernel, device.id, CL_KERNEL_WORK_GROUP_SIZE);
  if (most < device.group_size) throw Error(TENON_FAILED, "lower TENON_OPENCL_GROUP_SIZE");
  *loaded = new TenonProgram{owned};
}

void Launch(TenonContext* context, const TenonLaunch* launch, const TenonDispatch* call) {
  Enqueue(context, launch->stream, launch->label, [call](cl_command_queue queue, cl_event* done) {
    const std::lock_guard lock(call->program->arguments);
    cl_kernel kernel = call->program->kernel.get();
    for (int32_t i = 0; i < call->memory_count; ++i) {
      CL_CALL(clSetKernelArg, kernel, i, sizeof(cl_mem),
              static_cast<const void*>(call->memories + i));
    }
    CL_CALL(clSetKernelArg, kernel, call->memory_count, call->word_count * 8, call->words);
    const size_t group = call->group_size, items = group * call->group_count;
    CL_CALL(clEnqueueNDRangeKernel, queue, kernel, 1, nullptr, &items, &group, 0, nullptr, done);
  });
}

}  // namespace

Device Describe(cl_device_id id) {
  const Device device{id};
  const bool cpu = device.Get(CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU;
  const int most = std::bit_floor(std::min(device.Get(CL_DEVICE_MAX_WORK_GROUP_SIZE), 1024UL));
  const int usual = cpu ? 1 : std::min(most, 256);
  const int group = drivers::IntegerSetting("TENON_OPENCL_GROUP_SIZE", 1, most).value_or(usual);
  if (!std::has_single_bit<unsigned>(group)) {
    throw Error(TENON_INVALID, "TENON_OPENCL_GROUP_SIZE must be a power of two, but it is ", group);
  }
  const bool float64 = drivers::IntegerSetting("TENON_OPENCL_FLOAT64", 0, 1) != 0 &&
                       device.Get(CL_DEVICE_DOUBLE_FP_CONFIG) != 0;
  const bool exact = device.Get(CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
  const int width = cpu && group == 1 ? device.Get(CL_DEVICE_NATIVE_VECTOR_WIDTH_FLOAT) : 1;
  const char* options = exact ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w";
  const auto identity = Join(device.String(CL_DEVICE_NAME), "; ", device.String(CL_DEVICE_VERSION),
                             "; ", device.String(CL_DRIVER_VERSION), "; ", options);
  auto prelude = Join(float64 ? "#pragma OPENCL EXTENSION cl_khr_fp64 : enable" : "", kPrelude);
  return {id, float64, group, width, identity, prelude, options};
}

constexpr TenonExtension kExtension = {sizeof(TenonCompiler), TENON_EXT_COMPILE, 1};
const TenonCompiler kCompiler = {kExtension,  Guard<Target>, Guard<Compile>,
                                 Guard<Load>, Guard<Launch>, Guard<Delete<TenonProgram>>};

}  // namespace tenon::opencl
