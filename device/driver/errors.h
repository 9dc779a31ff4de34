// Turns a driver's status and message into torch's exceptions.
#ifndef TENON_DEVICE_DRIVER_ERRORS_H_
#define TENON_DEVICE_DRIVER_ERRORS_H_

#include <tenon/driver.h>

#include <exception>
#include <string>
#include <string_view>

namespace tenon {

// The message of this thread's latest failed driver call. Taking it clears it.
void SetFailure(std::string message);
std::string TakeFailure();
// Throws the exception that suits `status`, with the driver's message.
[[noreturn]] void ThrowFailure(TenonStatus status, std::string_view doing);
inline void Check(TenonStatus status, std::string_view doing) {
  if (status != TENON_OK) [[unlikely]] {
    ThrowFailure(status, doing);
  }
}

// Without the C++ stack that what() adds to torch's errors.
std::string MessageOf(const std::exception& error);

}  // namespace tenon

#endif  // TENON_DEVICE_DRIVER_ERRORS_H_
