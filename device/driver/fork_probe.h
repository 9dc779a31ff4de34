// Whether a driver that started before a fork works in the child.
//
// The threads that its start made are gone there, so its work may never end. But it may also make
// new ones, and nothing in its tables says which. So the child tries it.
#ifndef TENON_DEVICE_DRIVER_FORK_PROBE_H_
#define TENON_DEVICE_DRIVER_FORK_PROBE_H_

#include <chrono>
#include <set>
#include <string>

#include "device/driver/loader.h"

namespace tenon {

inline constexpr std::chrono::seconds kProbePatience{5};

// The IDs of the process's threads. Empty without /proc.
std::set<std::string> Threads();

// The first call begins a tiny copy, and no call waits past kProbePatience from then. A driver that
// is merely slow passes once it is done, and so does one that fails: its own errors will say more.
bool AnswersProbe(const Driver& driver);

}  // namespace tenon

#endif  // TENON_DEVICE_DRIVER_FORK_PROBE_H_
