// Lets Ctrl-C end a wait. Every long wait is cut into slices, and asks here between them.
#ifndef TENON_DEVICE_DRIVER_INTERRUPT_H_
#define TENON_DEVICE_DRIVER_INTERRUPT_H_

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>

namespace tenon {

inline constexpr std::chrono::nanoseconds kWaitSlice = std::chrono::milliseconds(50);

// What a signal may do to a thread's waits.
enum class Signals : uint8_t {
  kIgnored,
  // The default. The program's handlers run after the call, as they do on CUDA: one that began a
  // collective in the middle of another could never finish it.
  kCtrlCOnly,
  // For a wait that holds nothing, and is all that its call does.
  kHandled,
};

class SignalScope {
 public:
  explicit SignalScope(Signals signals);
  SignalScope(const SignalScope&) = delete;
  SignalScope& operator=(const SignalScope&) = delete;
  ~SignalScope();

 private:
  Signals outer_;
};

// `check` returns the exception that should end the calling thread's wait, if any. It is told how
// often Ctrl-C has come during that wait. The Python module installs one; it may take the GIL.
void SetInterruptCheck(std::exception_ptr (*check)(uint32_t ctrl_cs, bool run_handlers));
// Safe in a signal handler.
void CountCtrlC() noexcept;
uint32_t CtrlCCount() noexcept;
// For a thread that watches over another's wait, which began at that count.
bool InterruptedSince(uint32_t count);

// An earlier Ctrl-C has nothing to do with the wait that this thread now begins.
void BeginWait() noexcept;
// Call these with no lock held that a Python thread might want.
void ThrowIfInterrupted();
// For a driver, which cannot take an exception. RethrowInterrupt throws it later, if there is one.
bool Interrupted() noexcept;
void RethrowInterrupt();

// As changed.wait(lock, done), but Ctrl-C ends it. The lock is then no longer held.
template <typename Predicate>
void WaitUntil(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
               const Predicate& done) {
  if (done()) return;
  BeginWait();
  while (!changed.wait_for(lock, kWaitSlice, done)) {
    lock.unlock();
    ThrowIfInterrupted();
    lock.lock();
  }
}

}  // namespace tenon

#endif  // TENON_DEVICE_DRIVER_INTERRUPT_H_
