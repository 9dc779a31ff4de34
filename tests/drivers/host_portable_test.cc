// Copies the portable driver to an empty folder and multiplies two matrices with it. This is no
// GoogleTest, because that library would bring the build environment's libstdc++ with it.
//
// usage: host_portable_test BUILD_PREFIX FILE...
#include <dlfcn.h>

#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "tenon/driver.h"

namespace {

void Require(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", otherwise);
  std::exit(1);
}

TenonStatus Fail(TenonStatus status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vfprintf(stderr, format, arguments);
  va_end(arguments);
  return status;
}

TenonStatus Scratch(const TenonLaunch* /*launch*/, uint64_t bytes, TenonBuffer* out) {
  static std::array<float, 1 << 14> memory;
  out->address = memory.data();
  return bytes <= sizeof(memory) ? TENON_OK : TENON_OUT_OF_MEMORY;
}

// The product is of [[1, 2], [3, 4]] and [[5, 6], [7, 8]], each repeated along the sum.
void Multiply(const TenonDriver& driver, int64_t repeats) {
  const TenonCore core = {
      .size = sizeof(TenonCore), .fail = Fail, .scratch = Scratch, .thread_count = [] {
        return 1;
      }};
  TenonContext* context = nullptr;
  int32_t devices = 0;
  Require(driver.runtime->start(&core, &context, &devices) == TENON_OK, "start failed");
  TenonLaunch launch = {sizeof(TenonLaunch), 0, nullptr, "mm"};
  uintptr_t native = 0;
  Require(driver.runtime->stream_create(context, 0, 0, &launch.stream, &native) == TENON_OK,
          "stream_create failed");

  std::vector<float> values[] = {std::vector<float>(4), {}, {}};
  for (int64_t i = 0; i < repeats; ++i) {
    values[1].insert(values[1].end(), {1, 3, 2, 4});
    values[2].insert(values[2].end(), {5, 6, 7, 8});
  }
  const int64_t shapes[][3] = {{1, 2, 2}, {1, 2, 2 * repeats}, {1, 2 * repeats, 2}};
  const int64_t strides[][3] = {{0, 2, 1}, {0, 1, 2}, {0, 2, 1}};
  TenonBuffer buffers[3];
  TenonTensor tensors[3];
  for (int i = 0; i < 3; ++i) {
    buffers[i] = {.size = sizeof(TenonBuffer), .address = values[i].data()};
    tensors[i] = {sizeof(TenonTensor), &buffers[i], TENON_FLOAT32, 3, shapes[i], strides[i]};
  }
  const TenonMatmul call = {sizeof(TenonMatmul), &tensors[0], &tensors[1], &tensors[2], nullptr, 1};
  Require(driver.kernels->matmul(context, &launch, &call) == TENON_OK, "matmul failed");
  const auto n = static_cast<float>(repeats);
  Require(values[0] == std::vector<float>{19 * n, 22 * n, 43 * n, 50 * n}, "the product is wrong");
  driver.runtime->stream_destroy(context, launch.stream);
  driver.runtime->stop(context);
}

}  // namespace

int main(int count, char** arguments) {
  const char* scratch = std::getenv("TEST_TMPDIR");
  Require(count > 2 && scratch != nullptr, "run this with bazel test");
  const std::filesystem::path folder = scratch;
  for (int i = 2; i < count; ++i) {
    const std::filesystem::path file = arguments[i];
    std::filesystem::copy_file(file, folder / file.filename());
  }
  void* library = dlopen((folder / "libtenon_host.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  Require(library != nullptr, dlerror());
  const auto open = reinterpret_cast<decltype(&tenon_driver)>(dlsym(library, "tenon_driver"));
  // The driver's own tiles take the first, and oneDNN the second.
  for (const int64_t repeats : {1, 1024}) Multiply(*open(), repeats);

  const std::string prefix = std::filesystem::canonical(arguments[1]).string() + "/";
  std::ifstream mappings("/proc/self/maps");
  for (std::string line; std::getline(mappings, line);) {
    Require(line.find(prefix) == std::string::npos, line.c_str());
  }
}
