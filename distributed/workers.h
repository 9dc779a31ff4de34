// Threads for work that may wait for a peer.
#ifndef TENON_DISTRIBUTED_WORKERS_H_
#define TENON_DISTRIBUTED_WORKERS_H_

#include <c10/util/FunctionRef.h>

#include <functional>

namespace tenon {

// Starts `task` at once, on an idle thread or a new one, so that no task waits behind another.
// Threads are never joined: one may be stuck in a wait that cannot be ended. `task` must not throw.
void Spawn(std::function<void()> task);

// Asks `ready` at growing intervals until it says yes. Ctrl-C ends the wait.
void PollUntil(c10::function_ref<bool()> ready);

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_WORKERS_H_
