#include "drivers/cuda/runtime/library.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <sstream>
#include <string_view>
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

std::vector<fs::path> ListedIn(const char* variable) {
  const char* list = std::getenv(variable);
  std::istringstream entries(list != nullptr ? list : "");
  std::vector<fs::path> folders;
  for (std::string entry; std::getline(entries, entry, ':');) {
    if (!entry.empty()) folders.emplace_back(entry);
  }
  return folders;
}

// Where pip may have put NVIDIA's wheels: beside Tenon's package, on PYTHONPATH, or beside any
// library that Python has loaded.
std::vector<fs::path> Sites() {
  std::vector<fs::path> sites = ListedIn("PYTHONPATH");
  sites.insert(sites.begin(), kOwnFolder.parent_path().parent_path());
  std::ifstream mappings("/proc/self/maps");
  for (std::string line; std::getline(mappings, line);) {
    constexpr std::string_view kEnding = "-packages/";  // Of site-packages and dist-packages.
    const size_t start = line.find('/'), end = line.rfind(kEnding);
    if (end == std::string::npos || start > end) continue;
    const fs::path site = line.substr(start, end + kEnding.size() - 1 - start);
    if (std::ranges::count(sites, site) == 0) sites.push_back(site);
  }
  return sites;
}

// The wheels of CUDA 13 and later share a folder, but for cuDNN's and NCCL's.
std::vector<fs::path> WheelFolders(const std::string& wheel) {
  std::string name = wheel.substr(0, std::min(wheel.rfind("-cu1"), wheel.find("==")));
  std::ranges::replace(name.erase(0, std::size("nvidia")), '-', '_');
  std::vector<fs::path> folders;
  for (const fs::path& site : Sites()) {
    folders.push_back(site / "nvidia" / Join("cu", kMajor) / "lib");
    folders.push_back(site / "nvidia" / name / "lib");
  }
  return folders;
}

// As the build looks for a toolkit. A conda environment is laid out like one.
std::vector<fs::path> ToolkitFolders() {
  std::vector<fs::path> homes = ListedIn("CUDA_HOME"), folders;
  if (homes.empty()) {
    for (const fs::path& programs : ListedIn("PATH")) {
      std::error_code absent;
      const fs::path nvcc = fs::canonical(programs / "nvcc", absent);
      if (!absent) homes.push_back(nvcc.parent_path().parent_path());
    }
    std::ranges::copy(ListedIn("CONDA_PREFIX"), std::back_inserter(homes));
    homes.emplace_back("/usr/local/cuda");
  }
  for (const fs::path& home : homes) folders.insert(folders.end(), {home / "lib64", home / "lib"});
  return folders;
}

// Null if it is nowhere. A file that is there and does not load is an error, with `why` set.
void* Open(const std::string& file, const std::string& wheel, std::string& why) {
  const auto in = [&](const std::vector<fs::path>& folders) -> void* {
    for (const fs::path& folder : folders) {
      std::error_code unreadable;
      if (!why.empty() || !fs::exists(folder / file, unreadable)) continue;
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
  void* toolkits = in(ToolkitFolders());
  if (toolkits == nullptr && why.empty()) why = unlisted;
  return toolkits;
}

// Only CUDA 12's have the version in their names.
std::string ToolkitWheel(const char* name) {
  return Join("nvidia-", name, kMajor == 12 ? "-cu12" : Join("==", kMajor, ".*"));
}

Library Dnn() { return {"cuDNN", "libcudnn.so.9", Join("nvidia-cudnn-cu", kMajor)}; }

}  // namespace

Library::Library(std::string title, const std::string& file, const std::string& wheel)
    : title_(std::move(title)),
      cure_(Join("Run `pip install ", wheel.ends_with('*') ? Join("'", wheel, "'") : wheel,
                 "`, or put the folder of ", file, " in LD_LIBRARY_PATH")) {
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
  static const auto* const library = new Library(Dnn());
  return *library;
}

const Library& CollectiveLibrary() {
  static const auto* const library =
      new Library("NCCL", "libnccl.so.2", Join("nvidia-nccl-cu", kMajor));
  return *library;
}

std::string MissingLibraries() {
  std::string missing;
  const std::function<Library()> all[] = {CompilerLibrary, BlasLibrary, Dnn, CollectiveLibrary};
  for (const auto& library : all) {
    try {
      library();
    } catch (const Error& error) {
      missing += Join(missing.empty() ? "" : ". Also, ", error.what());
    }
  }
  return missing;
}

}  // namespace tenon::cuda
