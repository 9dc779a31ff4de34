#include "ops/portable_route.h"

#include "device/core_services.h"
#include "device/driver/errors.h"
#include "device/driver/loader.h"
#include "device/driver/visible_devices.h"
#include "device/stream/caller.h"
#include "portable/kernels/kernels.h"
#include "sdk/extensions.h"

namespace tenon {
namespace {

const std::optional<TenonCompiler>& Compiler() {
  static const auto compiler = []() -> std::optional<TenonCompiler> {
    const Driver* driver = LoadedDriver();
    if (driver == nullptr) return {};
    const auto found = FindExtension<TenonCompiler>(driver->extensions, TENON_EXT_COMPILE);
    if (!found || (found->target && found->compile && found->load && found->launch)) return found;
    TORCH_WARN("The ", driver->name, " driver's compile extension lacks a required function, so ",
               "it is not used. `python -m torch_tenon conformance` checks a driver.");
    return {};
  }();
  return compiler;
}

[[maybe_unused]] const bool lent = [] {
  LendKernels([] { return PortableKernels() != nullptr ? &portable::LentKernels() : nullptr; });
  return true;
}();

}  // namespace

bool HasCompiler() { return Compiler().has_value(); }

const TenonKernels* PortableKernels() {
  if (!HasCompiler()) return nullptr;
  const Driver& driver = UseDriver();
  static const TenonKernels* const kernels = [&] {
    portable::Start({.core = CoreServices(),
                     .context = driver.context,
                     .runtime = driver.runtime,
                     .compiler = *Compiler(),
                     .driver = driver.name + " " + driver.version,
                     .devices = AllDevices(),
                     .cache = portable::DefaultCache(),
                     .shows_progress = true,
                     .take_failure = TakeFailure,
                     .next_ticket = NextTick});
    return &portable::Kernels();
  }();
  return kernels;
}

}  // namespace tenon
