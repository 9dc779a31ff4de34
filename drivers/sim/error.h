// Inside the driver, failures are exceptions. Guard (context.h) stops them at the ABI.
#ifndef TENON_DRIVERS_SIM_ERROR_H_
#define TENON_DRIVERS_SIM_ERROR_H_

#include <sstream>
#include <stdexcept>
#include <string>

#include "tenon/driver.h"

namespace tenon::sim {

struct Error : std::runtime_error {
  Error(TenonStatus status, const std::string& message) : runtime_error(message), status(status) {}
  TenonStatus status;
};

template <typename... Parts>
[[noreturn]] void Fail(TenonStatus status, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(status, message.str());
}

// Checks a promise of the ABI. A real driver would trust the core; sim exists to catch it out.
template <typename... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    Fail(TENON_INVALID, parts...);
  }
}

// The exception being handled, whatever its type.
inline Error CurrentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& error) {
    return {TENON_FAILED, error.what()};
  }
}

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_ERROR_H_
