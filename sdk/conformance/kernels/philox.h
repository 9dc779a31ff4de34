// A Philox generator that shares no code with any driver's.
#ifndef TENON_SDK_CONFORMANCE_KERNELS_PHILOX_H_
#define TENON_SDK_CONFORMANCE_KERNELS_PHILOX_H_

#include <array>
#include <cstdint>

namespace tenon::conformance {

inline uint64_t RandomWord(uint64_t seed, uint64_t position, uint32_t k) {
  constexpr uint64_t kLow = 0xffffffff;
  std::array<uint64_t, 4> c = {position / 4 & kLow, position / 4 >> 32, k, 0};
  for (uint64_t round = 0; round < 10; ++round) {
    const uint64_t even = c[0] * 0xd2511f53, odd = c[2] * 0xcd9e8d57;
    const uint64_t key0 = seed + round * 0x9e3779b9, key1 = (seed >> 32) + round * 0xbb67ae85;
    c = {(odd >> 32 ^ c[1] ^ key0) & kLow, odd & kLow, (even >> 32 ^ c[3] ^ key1) & kLow,
         even & kLow};
  }
  return c[position % 4];
}

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_KERNELS_PHILOX_H_
