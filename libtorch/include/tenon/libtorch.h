// The tenon device for C++ programs that use LibTorch with no Python.
#ifndef TENON_LIBTORCH_H_
#define TENON_LIBTORCH_H_

#include <string>

namespace tenon {

// Loads the driver at `driver_path` and registers the device, after which torch::Device("tenon:0")
// works. Call it once, before any backward pass. Throws c10::Error, with the cause, if the device
// cannot be used; the process cannot then try another driver.
[[gnu::visibility("default")]] void Initialize(const std::string& driver_path);

}  // namespace tenon

#endif  // TENON_LIBTORCH_H_
