// tests/sdk/test_abi.py demands a row here for each difference from the frozen header of 1.0. The
// list has a file of its own so that a test can link the core with an invented one.
#include "device/driver/abi_growth.h"

namespace tenon {

std::span<const Addition> Additions() { return {}; }

}  // namespace tenon
