// Inside the driver, failures are exceptions. Guard stops them at the ABI.
#ifndef TENON_DRIVERS_SIM_RUNTIME_ERROR_H_
#define TENON_DRIVERS_SIM_RUNTIME_ERROR_H_

#include "drivers/common/error.h"

namespace tenon::sim {

using drivers::Error;
using drivers::Guard;

// Checks a promise of the ABI. A real driver would trust the core; sim exists to catch it out.
template <typename... Parts>
void Require(bool condition, const Parts&... message) {
  if (!condition) [[unlikely]] {
    throw Error(TENON_INVALID, message...);
  }
}

// The exception being handled, as work that failed on a stream reports it.
inline Error CurrentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return Error(TENON_FAILED, error.what());
  }
}

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_RUNTIME_ERROR_H_
