// A named kernel for an ATen operator goes in front of whatever served that operator before, which
// then runs the calls that the kernel does not.
#ifndef TENON_OPS_NAMED_ATEN_H_
#define TENON_OPS_NAMED_ATEN_H_

#include "ops/named/call.h"

namespace tenon {

// Throws if the kernel does not fit this torch.
void ServeAten(NamedKernelEntry kernel);

}  // namespace tenon

#endif  // TENON_OPS_NAMED_ATEN_H_
