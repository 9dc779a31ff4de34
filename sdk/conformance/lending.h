#ifndef TENON_SDK_CONFORMANCE_LENDING_H_
#define TENON_SDK_CONFORMANCE_LENDING_H_

#include <string>

#include "sdk/conformance/fake_core.h"

namespace tenon::conformance {

// Has the fake core lend the portable kernels to a driver with a compiler, as the real one does.
// Call it once in a process. They are started at first need, and kept in the folder `cache`, if
// any.
void LendPortableKernels(Driver& driver, const std::string& cache);

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_LENDING_H_
