#include "drivers/cuda/compiler/nvrtc.h"

#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "drivers/cuda/runtime/device.h"
#include "drivers/cuda/runtime/library.h"

namespace tenon::cuda {
namespace {

using drivers::Join;

#define TENON_OF_NVRTC(function) TENON_FUNCTION_OF(CompilerLibrary(), function)
#define TENON_NVRTC(function, ...) CheckNvrtc(TENON_OF_NVRTC(function)(__VA_ARGS__), #function)

void CheckNvrtc(nvrtcResult result, const char* what, const std::string& log = "") {
  if (result == NVRTC_SUCCESS) return;
  throw Error(result == NVRTC_ERROR_OUT_OF_MEMORY ? TENON_OUT_OF_MEMORY : TENON_FAILED, what, ": ",
              TENON_OF_NVRTC(nvrtcGetErrorString)(result), log.empty() ? "" : "\n", log.c_str());
}

template <typename Measure, typename Fetch>
std::string Output(nvrtcProgram program, Measure measure, Fetch fetch) {
  size_t bytes = 0;
  CheckNvrtc(measure(program, &bytes), "measuring NVRTC's output");
  std::string output(bytes, '\0');
  CheckNvrtc(fetch(program, output.data()), "fetching NVRTC's output");
  return output;
}
#define TENON_OUTPUT(program, name) \
  Output(program, TENON_OF_NVRTC(name##Size), TENON_OF_NVRTC(name))

// Its defaults keep subnormals, and round division and square roots correctly.
constexpr char kStandard[] = "--std=c++17";
// It would fuse across statements. Then a product less the greatest of such products, as in a fused
// softmax, is its rounding error and not 0, and for a mask's huge numbers exp overflows on that.
constexpr char kUnfused[] = "--fmad=false";

}  // namespace

Nvrtc::Nvrtc(int capability) {
  int count = 0;
  TENON_NVRTC(nvrtcGetNumSupportedArchs, &count);
  std::vector<int> known(count);
  TENON_NVRTC(nvrtcGetSupportedArchs, known.data());
  std::erase_if(known, [&](int each) { return each > capability; });
  if (known.empty()) throw Error(TENON_FAILED, "this NVRTC no longer compiles for sm_", capability);
  const int nearest = std::ranges::max(known);
  native_ = nearest == capability;
  architecture_ = Join("--gpu-architecture=", native_ ? "sm_" : "compute_", nearest);
}

std::string Nvrtc::Identity() const {
  int major = 0, minor = 0;
  TENON_NVRTC(nvrtcVersion, &major, &minor);
  return Join("NVRTC ", major, ".", minor, " ", architecture_, " ", kStandard, " ", kUnfused);
}

std::string Nvrtc::Compile(const std::string& source) const {
  nvrtcProgram program = nullptr;
  TENON_NVRTC(nvrtcCreateProgram, &program, source.c_str(), "tenon.cu", 0, nullptr, nullptr);
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owned(
      &program, TENON_OF_NVRTC(nvrtcDestroyProgram));
  const std::array options = {architecture_.c_str(), kStandard, kUnfused, "--disable-warnings"};
  const nvrtcResult result =
      TENON_OF_NVRTC(nvrtcCompileProgram)(program, options.size(), options.data());
  if (result != NVRTC_SUCCESS) {
    CheckNvrtc(result, "nvrtcCompileProgram", TENON_OUTPUT(program, nvrtcGetProgramLog));
  }
  return native_ ? TENON_OUTPUT(program, nvrtcGetCUBIN) : TENON_OUTPUT(program, nvrtcGetPTX);
}

}  // namespace tenon::cuda
