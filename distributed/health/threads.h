// Threads for work that may wait for a peer.
#ifndef TENON_DISTRIBUTED_HEALTH_THREADS_H_
#define TENON_DISTRIBUTED_HEALTH_THREADS_H_

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "device/driver/interrupt.h"

namespace tenon {

// Starts `task` at once, on an idle thread or a new one, so that no task waits behind another.
// Threads are never joined: one may be stuck in a wait that cannot be ended. `task` must not throw,
// and Ctrl-C does not end its waits. Throws if no thread can be started.
void Spawn(std::function<void()> task);

// The answer of `ask`, unless it throws, outlasts `limit` or gets no thread. It may go on after
// the return.
std::optional<std::string> RunWithTimeout(std::chrono::milliseconds limit,
                                          std::function<std::optional<std::string>()> ask);

struct Pauses {
  std::chrono::nanoseconds shortest = std::chrono::microseconds(20), longest = kWaitSlice;
};

// The pause between two polls, which adds at most an eighth to a long wait.
std::chrono::nanoseconds PauseAfter(std::chrono::nanoseconds waited, Pauses pauses = {});
// Asks `ready` at growing intervals until it says yes. Ctrl-C ends the wait.
void PollUntil(c10::function_ref<bool()> ready, Pauses pauses = {});

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_HEALTH_THREADS_H_
