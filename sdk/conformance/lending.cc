#include "sdk/conformance/lending.h"

#include <atomic>

#include "drivers/common/error.h"
#include "portable/kernels/kernels.h"
#include "portable/runtime/library.h"
#include "sdk/extensions.h"

namespace tenon::conformance {
namespace {

// False if the driver has no compiler.
bool StartLibrary(Driver& driver, const std::string& cache) {
  const auto compiler =
      FindExtension<TenonCompiler>(ExtensionsOf(driver.tables), TENON_EXT_COMPILE);
  if (!compiler) return false;
  std::vector<TenonDeviceInfo> devices;
  devices.reserve(driver.device_count);
  for (int32_t device = 0; device < driver.device_count; ++device) {
    devices.push_back(driver.Info(device));
  }
  static std::atomic<uint64_t> ticket = 0;
  const char* version = driver.tables.version;
  portable::Start(
      {.core = FakeCore(),
       .context = driver.context,
       .runtime = *driver.runtime,
       .compiler = *compiler,
       .driver = drivers::Join(driver.tables.name, " ", version != nullptr ? version : ""),
       .devices = devices,
       .cache = cache,
       .take_failure = [] { return LastError(); },
       .next_ticket = [] { return ++ticket; }});
  return true;
}

}  // namespace

void LendPortableKernels(Driver& driver, const std::string& cache) {
  static Driver& borrower = driver;
  static const std::string folder = cache;
  lend_kernels = []() -> const TenonKernels* {
    try {
      static const bool started = StartLibrary(borrower, folder);
      return started ? &portable::LentKernels() : nullptr;
    } catch (const drivers::Error& error) {
      throw Failure(error.what());
    }
  };
}

}  // namespace tenon::conformance
