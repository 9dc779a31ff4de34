#include "tenon/libtorch.h"

#include <c10/core/AutogradState.h>
#include <c10/util/Exception.h>

#include <atomic>

#include "custom/access.h"
#include "device/autograd_threads.h"
#include "device/driver/loader.h"
#include "device/registration.h"
#include "ops/fallback/borrowed_memory.h"
#include "ops/registration.h"
#include "ops/stats.h"

namespace tenon {

void Initialize(const std::string& driver_path) {
  static std::atomic_flag called;
  TORCH_CHECK(!called.test_and_set(),
              "tenon::Initialize has been called already, and a process has one driver.");
  TORCH_CHECK(!AutogradHasStarted(),
              "tenon::Initialize was called after a backward pass had run, and autograd counts "
              "devices only once. Call it at the start of the program.");
  RegisterDevice(driver_path, ReadStagingSetting());
  RegisterOperators();
  RegisterHandles();
  if (UseDriver().host_addressable) {
    WrapCpuAllocator();
    // Borrowed kernels run on the calling thread, so autograd's device thread would only add a
    // second team of OpenMP threads.
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  }
}

}  // namespace tenon
