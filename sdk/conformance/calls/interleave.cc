#include "sdk/conformance/calls/interleave.h"

#include <semaphore.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <ctime>
#include <random>

#include "sdk/conformance/check.h"

namespace tenon::conformance {
namespace {

// Where the first thread is, or was when the signal came.
enum Place : int { kBefore, kInside, kAfter };

// What the signal's handler shares with the threads. It uses nothing that takes a lock.
std::atomic<int> place, place_at_signal, asked, begun, ended;
std::atomic<double> call_seconds;
sem_t go;

void LetTheOtherCall(int) {
  place_at_signal = place.load();
  if (place != kInside) return;
  const int saved = errno;
  if (asked == ended) {
    ++asked;
    sem_post(&go);
  }
  // The other may first wait long for a processor. Once it has begun, a long wait is for a lock.
  const auto start = Clock::now();
  auto since = start;
  while (ended != asked && SecondsSince(since) < 0.0002 + 3 * call_seconds &&
         SecondsSince(start) < 0.1) {
    const bool had_begun = begun == asked;
    const timespec nap = {0, 20'000};
    nanosleep(&nap, nullptr);
    if (!had_begun) since = Clock::now();
  }
  errno = saved;
}

// Signals the thread that makes it. The C library's functions for this may be in another library.
class Timer {
 public:
  Timer() {
    struct sigaction action = {};
    action.sa_handler = LetTheOtherCall;
    action.sa_flags = SA_RESTART;
    sigevent event = {};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = SIGRTMIN + 7;
    event._sigev_un._tid = gettid();
    Need(sigaction(event.sigev_signo, &action, nullptr) == 0 &&
             syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &id_) == 0,
         "the system has no timer to spare");
  }
  Timer(const Timer&) = delete;
  ~Timer() { syscall(SYS_timer_delete, id_); }

  // Under a second. 0 cancels it.
  void Set(double seconds) const {
    const itimerspec once = {{}, {0, static_cast<long>(seconds * 1e9)}};
    syscall(SYS_timer_settime, id_, 0, &once, nullptr);
  }

 private:
  int id_ = 0;
};

}  // namespace

std::array<int, 2> Interleave(Driver& driver, const TenonLaunch (&launches)[2], int most,
                              const std::function<void(int, int)>& call) {
  // Waiting now and then bounds the scratch memory.
  const auto settle = [&](int thread, int calls) {
    if (calls % 16 == 0) Require(driver.Wait(launches[thread]), "stream_wait");
  };
  asked = begun = ended = 0;
  call_seconds = 0.001;
  sem_init(&go, 0, 0);
  std::jthread second([&](const std::stop_token& stop) {
    const std::stop_callback wake(stop, [] { sem_post(&go); });
    while (true) {
      while (sem_wait(&go) != 0) continue;
      if (begun == asked) return settle(1, 0);
      const auto start = Clock::now();
      call(1, begun++);
      call_seconds = std::min(call_seconds.load(), SecondsSince(start));
      settle(1, ++ended);
    }
  });

  const Timer timer;
  std::minstd_rand random(most);
  // A signal takes microseconds to come, so the call begins only after a pause. `lead` is steered
  // to the delay at which the signal meets its beginning, and `reach` to a little more than its
  // length.
  constexpr double kPause = 20e-6;
  double lead = kPause - 3e-6, reach = 10e-6;
  // Slow kernels get fewer calls. Processor time does not depend on how busy the machine is.
  const std::clock_t limit = std::clock() + CLOCKS_PER_SEC / 1000 * most / 4;
  int calls = 0, misses = 0;
  while (calls < most && (calls < 16 || std::clock() < limit)) {
    // Most of a quick call's time goes to waking a worker, after it has dealt with its arguments.
    const bool aims_early = calls % 3 != 0;
    place = kBefore;
    place_at_signal = kAfter;
    const auto start = Clock::now();
    timer.Set(lead + (aims_early ? 0 : std::uniform_real_distribution(0.0, reach)(random)));
    while (SecondsSince(start) < kPause && place_at_signal == kAfter) continue;
    if (place_at_signal == kBefore) {
      lead = std::min(lead + 0.2e-6, 0.1);
      if (++misses < 4 * most) continue;
    }
    place = kInside;
    call(0, calls);
    place = kAfter;
    timer.Set(0);
    if (aims_early) {
      lead = std::max(lead - (place_at_signal == kAfter ? 1e-6 : 0.2e-6), 1e-6);
    } else {
      reach = std::clamp(reach * (place_at_signal == kAfter ? 0.7 : 1.4), 1e-6, 0.1);
    }
    settle(0, ++calls);
  }
  second.request_stop();
  second.join();
  settle(0, 0);
  sem_destroy(&go);
  return {calls, ended};
}

}  // namespace tenon::conformance
