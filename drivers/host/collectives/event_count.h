#ifndef TENON_DRIVERS_HOST_COLLECTIVES_EVENT_COUNT_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_EVENT_COUNT_H_

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <ctime>

#include "drivers/host/runtime/completion.h"

namespace tenon::host {

// An event count on a futex, which wakes threads of any process that maps it. It lives in zeroed
// shared memory, and holds no lock that a killed process could leave taken.
class alignas(64) EventCount {
 public:
  uint32_t epoch() const { return epoch_; }

  // Call it after making a waiter's condition true.
  void Notify() {
    ++epoch_;
    if (sleepers_ != 0) syscall(SYS_futex, &epoch_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Spins for `spin`, and then sleeps. False if kPollInterval passes before `condition` holds.
  template <typename Condition>
  bool Wait(Condition condition, std::chrono::nanoseconds spin) {
    const Clock::time_point start = Clock::now();
    while (!condition()) {
      const std::chrono::nanoseconds waited = Clock::now() - start;
      if (waited >= kPollInterval) return false;
      if (waited < spin) {
        Relax();
        continue;
      }
      const timespec limit = {0, (kPollInterval - waited).count()};
      ++sleepers_;
      const uint32_t seen = epoch_;
      if (!condition()) syscall(SYS_futex, &epoch_, FUTEX_WAIT, seen, &limit, nullptr, 0);
      --sleepers_;
    }
    return true;
  }

 private:
  static void Relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::atomic<uint32_t> epoch_, sleepers_;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_EVENT_COUNT_H_
