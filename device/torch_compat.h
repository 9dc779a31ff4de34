// What differs between the versions of torch.
#ifndef TENON_DEVICE_TORCH_COMPAT_H_
#define TENON_DEVICE_TORCH_COMPAT_H_

#include <c10/core/impl/COW.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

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

}  // namespace tenon

#endif  // TENON_DEVICE_TORCH_COMPAT_H_
