// Chooses the platform and its devices.
#include <cstring>

#include "drivers/common/settings.h"
#include "drivers/opencl/context.h"

namespace tenon::opencl {
namespace {

// OpenCL reports an empty list as a failure.
template <typename Id>
std::vector<Id> List(auto query, auto... question) {
  cl_uint count = 0;
  std::vector<Id> ids(query(question..., 0, nullptr, &count) == CL_SUCCESS ? count : 0);
  if (!ids.empty()) Check(query(question..., count, ids.data(), nullptr), "a query");
  return ids;
}

std::string Name(cl_platform_id id) { return Info(CL(clGetPlatformInfo), id, CL_PLATFORM_NAME); }
std::string Name(cl_device_id id) { return Device{id}.Get(CL_DEVICE_NAME); }

// For each word of the setting, the one at that index, or all whose names contain the word.
template <typename Id>
std::vector<Id> Chosen(const char* setting, const std::vector<Id>& all) {
  std::vector<Id> chosen;
  std::istringstream words(std::getenv(setting) != nullptr ? std::getenv(setting) : "");
  for (std::string word; std::getline(words >> std::ws, word, ',');) {
    const bool is_index = word.find_first_not_of("0123456789") == std::string::npos;
    const size_t before = chosen.size();
    std::string listing;
    for (size_t i = 0; i < all.size(); ++i) {
      const std::string name = Name(all[i]);
      listing += Join("\n  ", i, ": ", name);
      if (is_index ? word == Join(i) : strcasestr(name.c_str(), word.c_str()) != nullptr) {
        chosen.push_back(all[i]);
      }
    }
    if (chosen.size() > before) continue;
    throw Error(TENON_INVALID, setting, " has \"", word, "\", but the choices are:", listing);
  }
  return chosen;
}

std::vector<cl_device_id> DevicesOf(const std::vector<cl_platform_id>& platforms) {
  constexpr cl_device_type kFast = CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_ACCELERATOR;
  for (const cl_device_type type : {kFast, cl_device_type{CL_DEVICE_TYPE_ALL}}) {
    for (cl_platform_id platform : platforms) {
      const auto found = List<cl_device_id>(CL(clGetDeviceIDs), platform, type);
      if (found.empty()) continue;
      const auto all = List<cl_device_id>(CL(clGetDeviceIDs), platform, CL_DEVICE_TYPE_ALL);
      if (auto chosen = Chosen("TENON_OPENCL_DEVICES", all); !chosen.empty()) return chosen;
      // As on the host driver, a CPU stands for as many devices as there are ranks.
      const bool repeats = type != kFast || drivers::IntegerSetting("TENON_DEVICE_COUNT", 1, 127);
      std::vector<cl_device_id> ids(repeats ? drivers::DeviceCountSetting() : found.size());
      for (size_t i = 0; i < ids.size(); ++i) ids[i] = found[i % found.size()];
      return ids;
    }
  }
  throw Error(TENON_FAILED, "found no device on the OpenCL platform \"", Name(platforms[0]),
              "\". Check that its kernel driver is loaded, and that you may open the device");
}

}  // namespace

std::vector<Device> ChooseDevices() {
  const auto all = List<cl_platform_id>(CL(clGetPlatformIDs));
  if (all.empty()) {
    throw Error(TENON_FAILED, "found no OpenCL platform. Install your device's OpenCL runtime, or ",
                "for the CPU, pocl-opencl-icd with apt or pocl-cpu from conda-forge");
  }
  const auto chosen = Chosen("TENON_OPENCL_PLATFORM", all);
  std::vector<Device> devices;
  for (auto id : DevicesOf(chosen.empty() ? all : chosen)) DescribeTarget(devices.emplace_back(id));
  return devices;
}

}  // namespace tenon::opencl
