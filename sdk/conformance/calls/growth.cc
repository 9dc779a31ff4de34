// The structs of a later core and of an earlier one.
#include <optional>

#include "sdk/conformance/calls/workload.h"
#include "sdk/conformance/suites.h"

namespace tenon::conformance {
namespace {

// What a later core adds is 0 for this driver.
template <typename Struct>
struct Longer : Struct {
  explicit Longer(const Struct& known) : Struct(known) { this->size = sizeof(*this); }
  uint64_t added[4] = {};
};

void TakesLongerStructs(Session& session) {
  Longer<TenonDeviceInfo> info({});
  Require(session.runtime->device_info(session.context, 0, &info),
          "device_info with a longer struct");
  const Longer launch(session.NewLaunch());
  const Bytes data = RandomBytes(0, 100);
  const Longer to(session.Allocate(data.size())), from(HostBuffer(data.data()));
  Require(session.runtime->copy(session.context, &launch, &to, &from, data.size()),
          "a copy with longer structs");
  ExpectBytes(session.Download<char>(launch, to, data.size()), data, "a copy with longer structs");
}

// TenonCore and TenonAttention have grown since ABI 1.0.
void RunInAnOlderCore(const TenonDriver& tables, TenonCore& core) {
  Need(tables.abi_minor >= 1, "needs ABI 1.1");
  core.size = offsetof(TenonCore, portable_kernels);
  core.abi_minor = 0;
  core.portable_kernels = []() -> const TenonKernels* {
    Breach(nullptr, "portable_kernels was called, which lies past the size of ABI 1.0's TenonCore");
  };
  std::optional<Driver> driver;
  try {
    driver.emplace(tables, &core);
  } catch (const Failure& failure) {
    ExpectRule("errors.message", !LastError().empty(), failure.what());
    Conclude(Verdict::kPassed, "it refuses a core of ABI 1.0: " + LastError());
  }
  const TenonLaunch launch = driver->NewLaunch();
  for (const Workload& workload : KernelWorkloads()) {
    if (std::string_view(workload.name) == "scaled_matmul") continue;
    const auto trial = Trial::Find(*driver, launch, workload, kTiny);
    if (!trial || !std::string_view(workload.name).starts_with("attention")) continue;
    trial->call.older_core = true;
    Expect(trial->Repeat(launch) && trial->Agrees(launch), workload.name,
           " heeded or declined a `window` that lay past the size of its TenonAttention");
  }
  Conclude(Verdict::kPassed, "");
}

}  // namespace

Checks GrowthChecks() {
  return {{"growth.longer_structs", TakesLongerStructs},
          {.name = "growth.older_core", .patience = 5, .before_start = RunInAnOlderCore}};
}

}  // namespace tenon::conformance
