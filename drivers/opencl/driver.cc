// The OpenCL driver's start: it chooses the platform and its devices.
#include "drivers/opencl/context.h"

namespace tenon::opencl {
namespace {

// OpenCL reports an empty list as a failure.
template <typename Id>
std::vector<Id> List(auto query, auto... question) {
  cl_uint count = 0;
  std::vector<Id> ids(query(question..., 0, nullptr, &count) == CL_SUCCESS ? count : 0);
  if (!ids.empty()) Check(query(question..., count, ids.data(), nullptr));
  return ids;
}

std::string Name(cl_platform_id id) { return Text(CL(clGetPlatformInfo), id, CL_PLATFORM_NAME); }
std::string Name(cl_device_id id) { return Device{id}.String(CL_DEVICE_NAME); }

// For each word of the setting, the one at that index, or all whose names contain the word.
template <typename Id>
std::vector<Id> Chosen(const char* setting, const std::vector<Id>& all) {
  std::vector<Id> chosen;
  std::istringstream words(std::getenv(setting) != nullptr ? std::getenv(setting) : "");
  for (std::string word; std::getline(words >> std::ws, word, ',');) {
    const bool is_index = word.find_first_not_of("0123456789") == std::string::npos;
    const size_t before = chosen.size();
    std::string choices;
    for (size_t i = 0; i < all.size(); ++i) {
      const bool named = strcasestr(Name(all[i]).c_str(), word.c_str()) != nullptr;
      if (is_index ? word == Join(i) : named) chosen.push_back(all[i]);
      choices += Join(i, " (", Name(all[i]), "), ");
    }
    if (chosen.size() > before) continue;
    throw Error(TENON_INVALID, setting, " must name one of ", choices, "but it has \"", word, '"');
  }
  return chosen;
}

std::vector<cl_device_id> ChooseDevices() {
  auto platforms = List<cl_platform_id>(CL(clGetPlatformIDs));
  if (platforms.empty()) {
    throw Error(TENON_FAILED, "found no OpenCL platform. Install your device's OpenCL runtime, or ",
                "for the CPU, pocl-opencl-icd with apt or pocl-cpu from conda-forge");
  }
  if (auto chosen = Chosen("TENON_OPENCL_PLATFORM", platforms); !chosen.empty()) platforms = chosen;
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

TenonStatus Start(const TenonCore* core, TenonContext** context, int32_t* device_count) {
  return drivers::Guarded(core, [&] {
    drivers::IntegerSetting("TENON_OPENCL_BLAS", 0, 1);  // Only here can a bad value be reported.
    // Otherwise PoCL generates a kernel's code again at its first launch, even from a binary.
    setenv("POCL_WORK_GROUP_SPECIALIZATION", "0", /*replace=*/0);
    setenv("POCL_PREGION_VALUE_REMAT", "0", 0);  // PoCL 7.1 would repeat a load after a barrier.
    std::vector<Device> devices;
    std::vector<cl_device_id> ids;
    for (cl_device_id id : ChooseDevices()) {
      devices.push_back(Describe(id));
      if (std::ranges::count(ids, id) == 0) ids.push_back(id);
    }
    cl_context cl = CL_MAKE(clCreateContext, nullptr, ids.size(), ids.data(), nullptr, nullptr);
    *context = new TenonContext{core, devices, cl};
    *device_count = static_cast<int32_t>(devices.size());
  });
}

void DeviceInfo(TenonContext* context, int32_t index, TenonDeviceInfo* info) {
  const Device& device = context->devices.at(index);
  Name(device.id).copy(info->name, sizeof(info->name) - 1);
  info->total_memory = device.Get(CL_DEVICE_GLOBAL_MEM_SIZE);
  info->max_allocation = device.Get(CL_DEVICE_MAX_MEM_ALLOC_SIZE);
  info->alignment = device.Get(CL_DEVICE_MEM_BASE_ADDR_ALIGN) / 8;
  info->compute_units = static_cast<int32_t>(device.Get(CL_DEVICE_MAX_COMPUTE_UNITS));
}

}  // namespace
}  // namespace tenon::opencl

const TenonDriver* tenon_driver() {
  using namespace tenon::opencl;
  static const TenonRuntime runtime =
      WithMemory(WithStreams({sizeof(TenonRuntime), Start, nullptr, Guard<DeviceInfo>}));
  static const TenonExtension* const extensions[] = {&kCompiler.extension, nullptr};
  static const TenonDriver driver = {sizeof(TenonDriver),
                                     TENON_ABI_MAJOR,
                                     TENON_ABI_MINOR,
                                     "opencl",
                                     "1.0",
                                     &runtime,
                                     BlasKernels(),
                                     nullptr,
                                     extensions,
                                     TENON_DRIVER_STARTS_LATE};
  return &driver;
}
