// On whose behalf a thread works. A late failure is owed to the program's own threads, and those
// hand some of their work to others: to autograd's, and to Tenon's background threads.
#ifndef TENON_DEVICE_STREAM_CALLER_H_
#define TENON_DEVICE_STREAM_CALLER_H_

#include <cstdint>

namespace tenon {

// A time on a clock that only orders the process's calls.
using Tick = uint64_t;
Tick CurrentTick();
Tick NextTick();

struct Caller {
  // The calling thread and the present, unless it is inside a BackgroundScope.
  static Caller Current();

  uint64_t thread;
  Tick asked;  // When it asked for the work.
};

// `find` gives the number of the thread for which the calling one works. Call it before all else.
void SetThreadFinder(uint64_t (*find)());

// While it lasts, this thread works for `caller`. Its waits do not wait for announced work, and a
// failure that they throw is still owed to the caller.
class BackgroundScope {
 public:
  explicit BackgroundScope(Caller caller);
  BackgroundScope(const BackgroundScope&) = delete;
  BackgroundScope& operator=(const BackgroundScope&) = delete;
  ~BackgroundScope();

 private:
  const Caller caller_;
  const Caller* outer_;
};

bool InBackground();

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_CALLER_H_
