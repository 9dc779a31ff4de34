// Kernels that the driver names by schema: its own operators, and ATen's. One that this torch
// cannot use is left out with a warning, since a driver is built once for many torch releases.
#ifndef TENON_OPS_NAMED_REGISTRATION_H_
#define TENON_OPS_NAMED_REGISTRATION_H_

namespace tenon {

// Call it once, after every other operator is registered.
void RegisterNamedKernels();

}  // namespace tenon

#endif  // TENON_OPS_NAMED_REGISTRATION_H_
