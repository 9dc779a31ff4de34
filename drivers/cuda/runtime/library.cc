#include "drivers/cuda/runtime/library.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <utility>
#include <vector>

#include "drivers/cuda/runtime/device.h"

namespace tenon::cuda {
namespace {

namespace fs = std::filesystem;
using drivers::Join;

constexpr int kMajor = CUDART_VERSION / 1000;

fs::path FolderOf(const void* code) {
  Dl_info info{};
  dladdr(code, &info);
  return fs::absolute(info.dli_fname).parent_path();
}

// Taken when the driver is loaded, since its path may be relative to that working folder.
const fs::path kOwnFolder = FolderOf(&kMajor);

// The wheels of CUDA 13 and later share a folder, but for cuDNN's and NCCL's.
std::vector<fs::path> WheelFolders(const std::string& wheel) {
  const fs::path nvidia = kOwnFolder.parent_path().parent_path() / "nvidia";
  std::string name = wheel.substr(0, wheel.rfind("-cu1")).substr(std::size("nvidia"));
  std::ranges::replace(name, '-', '_');
  return {nvidia / Join("cu", kMajor) / "lib", nvidia / name / "lib"};
}

// Null if it is nowhere. A file that is there and does not load is an error, with `why` set.
void* Open(const std::string& file, const std::string& wheel, std::string& why) {
  const auto in = [&](const std::vector<fs::path>& folders) -> void* {
    for (const fs::path& folder : folders) {
      if (!why.empty() || !fs::exists(folder / file)) continue;
      if (void* handle = dlopen((folder / file).c_str(), RTLD_NOW)) return handle;
      why = dlerror();
    }
    return nullptr;
  };
  if (void* beside = in({kOwnFolder}); beside != nullptr || !why.empty()) return beside;
  // A CUDA build of torch has loaded its own, and two copies of one library do not mix well.
  if (void* loaded = dlopen(file.c_str(), RTLD_NOW | RTLD_NOLOAD)) return loaded;
  if (void* own = in(WheelFolders(wheel)); own != nullptr || !why.empty()) return own;
  if (void* listed = dlopen(file.c_str(), RTLD_NOW)) return listed;
  const std::string unlisted = dlerror();
  const char* chosen = std::getenv("CUDA_HOME");
  const fs::path home = chosen != nullptr && *chosen != '\0' ? chosen : "/usr/local/cuda";
  void* toolkits = in({home / "lib64", home / "lib"});
  if (toolkits == nullptr && why.empty()) why = unlisted;
  return toolkits;
}

// Only CUDA 12's have the version in their names.
std::string ToolkitWheel(const char* name) {
  return Join("nvidia-", name, kMajor == 12 ? "-cu12" : "");
}

}  // namespace

Library::Library(std::string title, const std::string& file, const std::string& wheel)
    : title_(std::move(title)),
      cure_(Join("Run `pip install ", wheel, "`, or put the folder of ", file,
                 " in LD_LIBRARY_PATH")) {
  std::string why;
  handle_ = Open(file, wheel, why);
  if (handle_ == nullptr)
    throw Error(TENON_DECLINED, "there is no ", title_, " (", why, "). ", cure_);
}

void* Library::Find(const char* function) const {
  if (void* found = dlsym(handle_, function)) return found;
  throw Error(TENON_DECLINED, "this ", title_, " is too old to have ", function, ". ", cure_);
}

const Library& BlasLibrary() {
  static const auto* const library =
      new Library("cuBLASLt", Join("libcublasLt.so.", kMajor), ToolkitWheel("cublas"));
  return *library;
}

const Library& CompilerLibrary() {
  static const auto* const library = [] {
    const Library nvrtc("NVRTC", Join("libnvrtc.so.", kMajor), ToolkitWheel("cuda-nvrtc"));
    void* version = nvrtc.Find("nvrtcVersion");
    int major = 0, minor = 0;
    reinterpret_cast<decltype(&nvrtcVersion)>(version)(&major, &minor);
    // NVRTC asks the loader for this by name, and the loader does not look in NVRTC's folder.
    const std::string builtins = Join("libnvrtc-builtins.so.", major, ".", minor);
    if (dlopen((FolderOf(version) / builtins).c_str(), RTLD_NOW) == nullptr) {
      Library("library of NVRTC's built-in functions", builtins, ToolkitWheel("cuda-nvrtc"));
    }
    return new Library(nvrtc);
  }();
  return *library;
}

const Library& DnnLibrary() {
  BlasLibrary();
  CompilerLibrary();
  static const auto* const library =
      new Library("cuDNN", "libcudnn.so.9", Join("nvidia-cudnn-cu", kMajor));
  return *library;
}

const Library& CollectiveLibrary() {
  static const auto* const library =
      new Library("NCCL", "libnccl.so.2", Join("nvidia-nccl-cu", kMajor));
  return *library;
}

}  // namespace tenon::cuda
