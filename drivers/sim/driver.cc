// The sim driver: a device whose streams really are asynchronous and whose memory the host cannot
// touch, in plain code. It checks what the ABI promises a driver, and is the model for vendors.
#include "drivers/sim/context.h"

const TenonDriver* tenon_driver() {
  static constexpr TenonDriver kDriver = {
      sizeof(TenonDriver), TENON_ABI_MAJOR, TENON_ABI_MINOR, "sim", "1.0", &tenon::sim::kRuntime};
  return &kDriver;
}
