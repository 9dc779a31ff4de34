// What depends on torch's internals, and so may differ between its versions.
#ifndef TENON_DEVICE_TORCH_COMPAT_H_
#define TENON_DEVICE_TORCH_COMPAT_H_

#include <c10/core/impl/COW.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <vector>

// Marks a method that only newer versions declare in the base class, in place of `override`.
#define TENON_OVERRIDE_IF_DECLARED

namespace tenon {

// Newer versions combine flags, and keep timing in the bit that BACKEND_DEFAULT had.
inline bool AsksForTiming(c10::EventFlag flag) { return (static_cast<int>(flag) & 1) != 0; }

// Whether a write to the c10::StorageImpl must first give it bytes of its own.
bool IsLazy(const auto& storage) {
  if constexpr (requires { storage.has_materializer(); }) {
    return storage.has_materializer();
  } else {
    return c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
  }
}

// Autograd counts devices once, at the process's first backward pass.
bool AutogradHasStarted();

// For exit. Waits until all of autograd's threads have started, and those of `devices` have let go
// of their work, but no longer than `limit`. Both may need the GIL. Name no unused device: its
// thread would select that index on every backend, which on CUDA makes a context.
void AwaitAutogradThreads(const std::vector<c10::DeviceIndex>& devices,
                          std::chrono::milliseconds limit);

}  // namespace tenon

#endif  // TENON_DEVICE_TORCH_COMPAT_H_
