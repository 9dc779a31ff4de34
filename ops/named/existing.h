// A named kernel for an operator of ATen's or of another library's goes in front of whatever would
// serve that operator, which then runs the calls that the kernel does not.
#ifndef TENON_OPS_NAMED_EXISTING_H_
#define TENON_OPS_NAMED_EXISTING_H_

#include "ops/named/call.h"
#include "ops/named/registration.h"

namespace tenon {

// Throws if the kernel is known not to fit. The library need not have been loaded.
void ServeExisting(NamedKernelEntry kernel, UsualRoute usual);

// From a kernel for the device's autograd key, runs what would have had that key without it.
void PassToAutograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack);

}  // namespace tenon

#endif  // TENON_OPS_NAMED_EXISTING_H_
