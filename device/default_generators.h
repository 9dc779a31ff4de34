#ifndef TENON_DEVICE_DEFAULT_GENERATORS_H_
#define TENON_DEVICE_DEFAULT_GENERATORS_H_

#include <ATen/core/Generator.h>

#include <vector>

namespace tenon {

// One for each device that there could be, so that seeding need not start the driver to count them.
const std::vector<at::Generator>& DefaultGenerators();

}  // namespace tenon

#endif  // TENON_DEVICE_DEFAULT_GENERATORS_H_
