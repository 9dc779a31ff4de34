// Tenon's portable kernels, through the driver's compiler, under the checks of the kernel table.
#include <atomic>

#include "portable/kernels/kernels.h"
#include "portable/runtime/library.h"
#include "sdk/conformance/suites.h"
#include "sdk/extensions.h"

namespace tenon::conformance {
namespace {

void StartPortable(Session& session) {
  const auto compiler =
      FindExtension<TenonCompiler>(ExtensionsOf(session.tables), TENON_EXT_COMPILE);
  Need(compiler.has_value(), "needs the compile extension");
  std::vector<TenonDeviceInfo> devices;
  devices.reserve(session.device_count);
  for (int32_t device = 0; device < session.device_count; ++device) {
    devices.push_back(session.Info(device));
  }
  static std::atomic<uint64_t> ticket = 0;
  const char* version = session.tables.version;
  portable::Start({.core = FakeCore(),
                   .context = session.context,
                   .runtime = *session.runtime,
                   .compiler = *compiler,
                   .driver = Join(session.tables.name, " ", version != nullptr ? version : ""),
                   .devices = devices,
                   .cache = session.cache,
                   .take_failure = [] { return LastError(); },
                   .next_ticket = [] { return ++ticket; }});
  session.ReplaceKernels(portable::Kernels(), [](TenonStream* stream) {
    // It would pass as a call that was declined.
    Expect(portable::CountsSoFar().failed == 0, "a kernel did not compile; its log is above");
    return portable::TakeFault(stream, UINT64_MAX);
  });
}

}  // namespace

Checks PortableChecks(const Checks& others) {
  constexpr std::string_view kGroup = "kernel.";
  Checks checks;
  for (const Check& check : others) {
    if (!check.name.starts_with(kGroup)) continue;
    checks.push_back({"portable." + check.name.substr(kGroup.size()),
                      [body = check.body](Session& session) {
                        StartPortable(session);
                        body(session);
                      },
                      /*world=*/1, /*patience=*/5});
  }
  return checks;
}

}  // namespace tenon::conformance
