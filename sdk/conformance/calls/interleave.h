// Makes two threads' calls overlap, however few and busy the processors are.
//
// Threads that merely run side by side seldom meet in a window of a microsecond. So a timer's
// signal stops the first thread at a random point inside its call, and the second makes a whole
// call meanwhile. If that blocks on a lock, the first goes on. A correct driver sees only a slow
// thread.
#ifndef TENON_SDK_CONFORMANCE_CALLS_INTERLEAVE_H_
#define TENON_SDK_CONFORMANCE_CALLS_INTERLEAVE_H_

#include <array>
#include <functional>

#include "sdk/conformance/fake_core.h"

namespace tenon::conformance {

// Runs call(thread, 0), call(thread, 1) and so on, at most `most` times on each thread. Gives how
// many calls each made, once its stream has done their work.
std::array<int, 2> Interleave(Driver& driver, const TenonLaunch (&launches)[2], int most,
                              const std::function<void(int thread, int number)>& call);

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_CALLS_INTERLEAVE_H_
