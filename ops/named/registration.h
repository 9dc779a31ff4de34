// Kernels that the driver names by schema: for its own operators, ATen's and other libraries'. One
// that cannot be used is left out with a warning, since a driver is built once for many releases.
#ifndef TENON_OPS_NAMED_REGISTRATION_H_
#define TENON_OPS_NAMED_REGISTRATION_H_

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <vector>

namespace tenon {

// Runs another library's operator as if it had no kernel for the device.
using UsualRoute = void (*)(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Call it once, after every other operator is registered.
void RegisterNamedKernels(UsualRoute usual);

// The driver's own operators that have a function of shapes. While they are traced, `new_size`
// makes a symbol for each size that depends on the data.
std::vector<std::string> TraceNamedKernels(c10::SymInt (*new_size)());

}  // namespace tenon

#endif  // TENON_OPS_NAMED_REGISTRATION_H_
