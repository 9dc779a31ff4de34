// Lets Ctrl-C end a wait. Every long wait is cut into slices, and asks here between them.
#ifndef TENON_DEVICE_DRIVER_INTERRUPT_H_
#define TENON_DEVICE_DRIVER_INTERRUPT_H_

#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>

namespace tenon {

inline constexpr std::chrono::nanoseconds kWaitSlice = std::chrono::milliseconds(50);

// `check` returns the exception that should end the calling thread's wait, if any. The Python
// module installs one; it may take the GIL.
void SetInterruptCheck(std::exception_ptr (*check)());

// Call these with no lock held that a Python thread might want.
void ThrowIfInterrupted();
// For a driver, which cannot take an exception. RethrowInterrupt throws it later, if there is one.
bool Interrupted() noexcept;
void RethrowInterrupt();

// As changed.wait(lock, done), but Ctrl-C ends it. The lock is then no longer held.
template <typename Predicate>
void WaitUntil(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
               const Predicate& done) {
  while (!changed.wait_for(lock, kWaitSlice, done)) {
    lock.unlock();
    ThrowIfInterrupted();
    lock.lock();
  }
}

}  // namespace tenon

#endif  // TENON_DEVICE_DRIVER_INTERRUPT_H_
