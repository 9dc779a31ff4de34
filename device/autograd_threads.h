// Looks into autograd's engine, which starts a thread for each device and offers no way to wait for
// them.
#ifndef TENON_DEVICE_AUTOGRAD_THREADS_H_
#define TENON_DEVICE_AUTOGRAD_THREADS_H_

#include <c10/core/Device.h>

#include <chrono>
#include <cstdint>
#include <vector>

namespace tenon {

// Autograd counts devices once, at the process's first backward pass.
bool AutogradHasStarted();

// A number for the calling thread. Autograd's threads give that of the thread whose forward pass
// they are differentiating.
uint64_t ThreadBeingServed();

// For exit. Waits until all of autograd's threads have started, and those of `devices` have let go
// of their work, but no longer than `limit`. Both may need the GIL. Name no unused device: its
// thread would select that index on every backend, which on CUDA makes a context.
void AwaitAutogradThreads(const std::vector<c10::DeviceIndex>& devices,
                          std::chrono::milliseconds limit);

}  // namespace tenon

#endif  // TENON_DEVICE_AUTOGRAD_THREADS_H_
