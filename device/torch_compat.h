// What depends on torch's internals, and so may differ between its versions.
#ifndef TENON_DEVICE_TORCH_COMPAT_H_
#define TENON_DEVICE_TORCH_COMPAT_H_

namespace tenon {

// Autograd counts devices once, at the process's first backward pass.
bool AutogradHasStarted();

}  // namespace tenon

#endif  // TENON_DEVICE_TORCH_COMPAT_H_
