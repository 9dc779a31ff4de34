// A driver's code throws, and Guard turns that into a status at the ABI's edge.
#ifndef TENON_DRIVERS_COMMON_ERROR_H_
#define TENON_DRIVERS_COMMON_ERROR_H_

#include <exception>
#include <new>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "tenon/driver.h"

namespace tenon::drivers {

template <typename... Parts>
std::string Join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

class Error : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Error(TenonStatus status, const Parts&... message)
      : std::runtime_error(Join(message...)), status_(status) {}

  TenonStatus status() const { return status_; }

 private:
  TenonStatus status_;
};

// A failure that the core has already recorded, and that must go back to it unchanged.
struct CoreFailure {
  TenonStatus status;
};

inline void CheckCore(TenonStatus status) {
  if (status != TENON_OK) throw CoreFailure{status};
}

// Runs `body`, which returns a status, or nothing for TENON_OK.
template <typename Body>
TenonStatus Guarded(const TenonCore* core, Body body) {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return TENON_OK;
    } else {
      return body();
    }
  } catch (const Error& error) {
    return core->fail(error.status(), "%s", error.what());
  } catch (const CoreFailure& failure) {
    return failure.status;
  } catch (const std::bad_alloc&) {
    return core->fail(TENON_OUT_OF_MEMORY, "the driver ran out of host memory");
  } catch (const std::exception& error) {
    return core->fail(TENON_FAILED, "%s", error.what());
  }
}

// Makes a table entry of a function that throws its failures, as in `.copy = Guard<Copy>`. The
// driver's TenonContext must have the core in a member named `core`.
template <auto function, typename Context, typename... Arguments>
TenonStatus Guard(Context* context, Arguments... arguments) {
  return Guarded(context->core, [&] { return function(context, arguments...); });
}

}  // namespace tenon::drivers

#endif  // TENON_DRIVERS_COMMON_ERROR_H_
