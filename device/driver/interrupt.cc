#include "device/driver/interrupt.h"

#include <atomic>
#include <utility>

namespace tenon {
namespace {

std::atomic<std::exception_ptr (*)(uint32_t, bool)> interrupt_check{nullptr};
std::atomic<uint32_t> ctrl_cs = 0;
thread_local uint32_t ctrl_cs_before_wait = 0;
thread_local Signals allowed = Signals::kCtrlCOnly;
thread_local std::exception_ptr interrupt;

std::exception_ptr CheckSignals(bool run_handlers) {
  const auto check = interrupt_check.load();
  if (check == nullptr || allowed == Signals::kIgnored) return nullptr;
  // A handler's own calls start afresh.
  const SignalScope in_handler(Signals::kCtrlCOnly);
  return check(ctrl_cs - ctrl_cs_before_wait, run_handlers);
}

}  // namespace

SignalScope::SignalScope(Signals signals) : outer_(allowed) {
  if (allowed != Signals::kIgnored) allowed = signals;
}

SignalScope::~SignalScope() { allowed = outer_; }

void SetInterruptCheck(std::exception_ptr (*check)(uint32_t, bool)) { interrupt_check = check; }

void CountCtrlC() noexcept { ++ctrl_cs; }

uint32_t CtrlCCount() noexcept { return ctrl_cs; }

bool InterruptedSince(uint32_t count) {
  const auto check = interrupt_check.load();
  return check != nullptr && check(ctrl_cs - count, /*run_handlers=*/false) != nullptr;
}

void BeginWait() noexcept { ctrl_cs_before_wait = ctrl_cs; }

void ThrowIfInterrupted() {
  RethrowInterrupt();
  if (const std::exception_ptr found = CheckSignals(allowed == Signals::kHandled)) {
    std::rethrow_exception(found);
  }
}

bool Interrupted() noexcept {
  if (!interrupt) interrupt = CheckSignals(/*run_handlers=*/false);
  return interrupt != nullptr;
}

void RethrowInterrupt() {
  if (interrupt) std::rethrow_exception(std::exchange(interrupt, nullptr));
}

}  // namespace tenon
