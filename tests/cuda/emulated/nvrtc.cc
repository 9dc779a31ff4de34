// NVRTC, which has the machine's C++ compiler build each kernel for the CPU.
//
// With EMULATED_REAL_NVRTC set to the path of NVIDIA's, that one must first accept the kernel, with
// the driver's options, for each architecture that is listed here.
#include <dlfcn.h>
#include <nvrtc.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

namespace {

// Headers would take most of the compiler's time. Threads of a block take turns on one of the host.
constexpr char kBefore[] = R"(
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static __thread
static __thread struct { unsigned x; } threadIdx, blockIdx;
static __thread void (*emulated_barrier)();
static void __syncthreads() {
  const unsigned own = threadIdx.x;
  emulated_barrier();
  threadIdx.x = own;
}
static void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
template <typename T>
static void atomicAdd(T* sum, T term) {
  T old = *sum, next;
  do next = old + term;
  while (!__atomic_compare_exchange(sum, &old, &next, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
}
#define BOTH(name, parameters, ...) \
  static float name parameters(float) { return __builtin_##name##f(__VA_ARGS__); } \
  static double name parameters(double) { return __builtin_##name(__VA_ARGS__); }
#define ONE(T) (T a)
#define TWO(T) (T a, T b)
#define THREE(T) (T a, T b, T c)
#define SCALED(T) (T a, int b)
#define F1(name) BOTH(name, ONE, a)
#define F2(name) BOTH(name, TWO, a, b)
#define IS(name) template <typename T> static bool name(T a) { return __builtin_##name(a); }
namespace emulated {
F1(acos) F1(acosh) F1(asin) F1(asinh) F1(atan) F1(atanh) F1(cbrt) F1(ceil) F1(cos) F1(cosh) F1(erf)
F1(erfc) F1(exp) F1(exp2) F1(expm1) F1(fabs) F1(floor) F1(lgamma) F1(log) F1(log10) F1(log1p)
F1(log2) F1(rint) F1(round) F1(sin) F1(sinh) F1(sqrt) F1(tan) F1(tanh) F1(trunc) F2(atan2)
F2(copysign) F2(fmax) F2(fmin) F2(fmod) F2(hypot) F2(nextafter) F2(pow) BOTH(fma, THREE, a, b, c)
BOTH(ldexp, SCALED, a, b) IS(isfinite) IS(isinf) IS(isnan) IS(signbit)
#undef BOTH
#undef ONE
#undef TWO
#undef THREE
#undef SCALED
#line 1
)";

// See binary.h. The names are unlike any macro's.
constexpr char kAfter[] = R"(
}
template <typename> struct Emulated;
template <typename... Parameter>
struct Emulated<void(Parameter...)> {
  static constexpr struct Sizes { unsigned long emulated_each[sizeof...(Parameter) + 1]; } kSizes = {sizeof(Parameter)...};
  template <int... emulated_i>
  static void Run(void** emulated_at) { emulated::tenon_main(*(Parameter*)emulated_at[emulated_i]...); }
  static void Start(void** emulated_at) { Run<__integer_pack(sizeof...(Parameter))...>(emulated_at); }
};
using EmulatedKernel = Emulated<decltype(emulated::tenon_main)>;
extern "C" {
EmulatedKernel::Sizes emulated_sizes = EmulatedKernel::kSizes;
void emulated_thread(void** emulated_at, unsigned emulated_b, unsigned emulated_t, void (*emulated_f)()) {
  blockIdx.x = emulated_b;
  threadIdx.x = emulated_t;
  emulated_barrier = emulated_f;
  EmulatedKernel::Start(emulated_at);
}
}
)";

// As CUDA does, it narrows within braces.
constexpr char kCommand[] =
    "cd \"$0\" && g++ -std=c++17 -O1 -w -Wno-narrowing -fwrapv -fPIC -shared -nostartfiles "
    "-nodefaultlibs -fno-exceptions -fno-semantic-interposition -s kernel.cc -lm -lc -o binary "
    "$1 2>log";
constexpr char kFusing[] = "-march=native -ffp-contract=fast -fexpensive-optimizations";

constexpr int kArchitectures[] = {80, 90};

const char* RealPath() { return std::getenv("EMULATED_REAL_NVRTC"); }

void* RealFunction(const char* name) {
  static void* const library = [] {
    const std::filesystem::path path = RealPath();
    dlopen((path.parent_path() / "libnvrtc-builtins.so").c_str(), RTLD_NOW);
    return dlopen(path.c_str(), RTLD_NOW | RTLD_DEEPBIND);
  }();
  return dlsym(library, name);
}
#define TENON_REAL(function) reinterpret_cast<decltype(&(function))>(RealFunction(#function))

// Empty if it compiles.
std::string RealComplaint(const std::string& source, std::vector<const char*> options) {
  for (const int each : kArchitectures) {
    const std::string architecture = "--gpu-architecture=sm_" + std::to_string(each);
    options[0] = architecture.c_str();
    nvrtcProgram program = nullptr;
    TENON_REAL(nvrtcCreateProgram)(&program, source.c_str(), "tenon.cu", 0, nullptr, nullptr);
    TENON_REAL(nvrtcCompileProgram)(program, options.size(), options.data());
    size_t code = 0, length = 0;
    TENON_REAL(nvrtcGetCUBINSize)(program, &code);
    TENON_REAL(nvrtcGetProgramLogSize)(program, &length);
    std::string log(length, '\0');
    TENON_REAL(nvrtcGetProgramLog)(program, log.data());
    TENON_REAL(nvrtcDestroyProgram)(&program);
    if (code == 0) return log.insert(0, "NVIDIA's NVRTC, with " + architecture + ": ");
  }
  return "";
}

std::string Contents(const std::filesystem::path& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

nvrtcResult Measure(const std::string& output, size_t* bytes) {
  *bytes = output.size();
  return NVRTC_SUCCESS;
}

nvrtcResult Fetch(const std::string& output, char* to) {
  output.copy(to, output.size());
  return NVRTC_SUCCESS;
}

}  // namespace

struct _nvrtcProgram {  // NOLINT(bugprone-reserved-identifier): NVIDIA's name.
  std::string source, log, binary;
  bool native;
};

const char* nvrtcGetErrorString(nvrtcResult) { return "NVRTC_ERROR_COMPILATION"; }

// No real one has these versions, so their caches stay apart. So do those of checked kernels.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 0;
  *minor = RealPath() != nullptr;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = std::size(kArchitectures);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* known) {
  std::ranges::copy(kArchitectures, known);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int,
                               const char* const*, const char* const*) {
  *program = new _nvrtcProgram{source};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  if (RealPath() != nullptr) {
    program->log = RealComplaint(program->source, {options, options + count});
    if (!program->log.empty()) return NVRTC_ERROR_COMPILATION;
  }
  program->native = std::string(options[0]).starts_with("--gpu-architecture=sm_");
  std::string folder = std::filesystem::temp_directory_path() / "nvrtc-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return NVRTC_ERROR_INTERNAL_ERROR;
  std::ofstream(folder + "/kernel.cc") << kBefore << program->source << kAfter;
  const bool fuses = std::count(options, options + count, std::string("--fmad=false")) == 0;
  const char* arguments[] = {"sh", "-c", kCommand, folder.c_str(), fuses ? kFusing : "", nullptr};
  pid_t child = 0;
  int status = -1;
  if (posix_spawn(&child, "/bin/sh", nullptr, nullptr, const_cast<char**>(arguments), environ) ==
      0) {
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  }
  program->log = Contents(folder + "/log");
  program->binary = Contents(folder + "/binary");
  std::filesystem::remove_all(folder);
  return status == 0 ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

// As the real one, it has no machine code for a virtual architecture.
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) {
  return Measure(program->native ? program->binary : "", bytes);
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* to) {
  return Fetch(program->native ? program->binary : "", to);
}
nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* bytes) {
  return Measure(program->binary, bytes);
}
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* to) { return Fetch(program->binary, to); }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* bytes) {
  return Measure(program->log, bytes);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* to) { return Fetch(program->log, to); }
