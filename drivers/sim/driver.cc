// The sim driver: a device whose streams really are asynchronous and whose memory the host cannot
// touch, in plain code. It checks what the ABI promises a driver, and is the model for vendors.
#include "drivers/sim/runtime/context.h"

const TenonDriver* tenon_driver() {
  using namespace tenon::sim;
  constexpr auto offer = [](const TenonKernels* kernels, const TenonCollectives* collectives) {
    return TenonDriver{sizeof(TenonDriver), TENON_ABI_MAJOR, TENON_ABI_MINOR, "sim", "1.0",
                       &kRuntime,           kernels,         collectives};
  };
  static constexpr TenonDriver kLevels[] = {offer(nullptr, nullptr), offer(&kKernels, nullptr),
                                            offer(&kKernels, &kCollectives)};
  try {
    return &kLevels[ReadSettings().level - 1];
  } catch (...) {
    return &kLevels[0];  // Only `start` can say what is wrong, and it will.
  }
}
