#include "device/driver/interrupt.h"

#include <atomic>
#include <utility>

namespace tenon {
namespace {

std::atomic<std::exception_ptr (*)()> interrupt_check{nullptr};
thread_local std::exception_ptr interrupt;

}  // namespace

void SetInterruptCheck(std::exception_ptr (*check)()) { interrupt_check = check; }

void ThrowIfInterrupted() {
  if (Interrupted()) RethrowInterrupt();
}

bool Interrupted() noexcept {
  const auto check = interrupt_check.load();
  if (check != nullptr && !interrupt) interrupt = check();
  return interrupt != nullptr;
}

void RethrowInterrupt() {
  if (interrupt) std::rethrow_exception(std::exchange(interrupt, nullptr));
}

}  // namespace tenon
