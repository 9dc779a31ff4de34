// Random state is a (seed, offset) pair, stored as 16 bytes in that order, which DTensor assumes.
#ifndef TENON_DEVICE_GENERATOR_H_
#define TENON_DEVICE_GENERATOR_H_

#include <ATen/core/Generator.h>

#include <cstdint>
#include <optional>

namespace tenon {

struct RandomState {
  uint64_t seed;
  uint64_t offset;
};

const at::Generator& DefaultGenerator(c10::DeviceIndex device);
at::Generator NewGenerator(c10::DeviceIndex device);

// Takes `count` positions from `generator`, or from the device's default one if there is none.
RandomState DrawPositions(const std::optional<at::Generator>& generator, c10::DeviceIndex device,
                          uint64_t count);

// A CPU generator for one call of a CPU kernel, whose whole state follows from a fresh draw.
at::Generator DrawCpuGenerator(const std::optional<at::Generator>& generator,
                               c10::DeviceIndex device);

}  // namespace tenon

#endif  // TENON_DEVICE_GENERATOR_H_
