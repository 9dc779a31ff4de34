#include "device/driver/errors.h"

#include <c10/util/Exception.h>

#include <utility>

#include "device/driver/interrupt.h"
#include "device/driver/loader.h"

namespace tenon {
namespace {

thread_local std::string failure;

}  // namespace

void SetFailure(std::string message) { failure = std::move(message); }

std::string TakeFailure() {
  return failure.empty() ? "the driver gave no reason" : std::exchange(failure, {});
}

void ThrowFailure(TenonStatus status, std::string_view doing) {
  const std::string message =
      c10::str(doing, ": the ", FindDriver()->name, " driver reports: ", TakeFailure());
  if (status == TENON_INTERRUPTED) RethrowInterrupt();
  TORCH_CHECK_WITH(OutOfMemoryError, status != TENON_OUT_OF_MEMORY, message);
  TORCH_CHECK_INDEX(status != TENON_BAD_INDEX, message);
  TORCH_CHECK(false, message);
}

std::string MessageOf(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->msg() : error.what();
}

}  // namespace tenon
