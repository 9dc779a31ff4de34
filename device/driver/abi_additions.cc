// tests/sdk/test_abi.py demands a row here for each difference from the frozen header of 1.0. The
// list has a file of its own so that a test can link the core with an invented one.
#include "device/driver/abi_growth.h"

namespace tenon {

std::span<const Addition> Additions() {
  static constexpr Addition kAdditions[] = {
      {1, "TenonDriver.extensions"},
      {1, "TenonDriver.flags"},
      {1, "TENON_DRIVER_STARTS_LATE"},
  };
  return kAdditions;
}

}  // namespace tenon
