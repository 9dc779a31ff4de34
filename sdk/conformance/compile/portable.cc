// Tenon's portable kernels, through the driver's compiler, under the checks of the kernel table.
#include "portable/kernels/kernels.h"
#include "portable/runtime/library.h"
#include "sdk/conformance/suites.h"

namespace tenon::conformance {
void StartPortable(Session& session) {
  Need(lend_kernels() != nullptr, "needs the compile extension");
  session.ReplaceKernels(portable::LentKernels(), [](TenonStream* stream) {
    // It would pass as a call that was declined.
    Expect(portable::CountsSoFar().failed == 0, "a kernel did not compile; its log is above");
    return portable::TakeFault(stream, UINT64_MAX);
  });
}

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
