// Philox4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
#ifndef TENON_DRIVERS_COMMON_PHILOX_H_
#define TENON_DRIVERS_COMMON_PHILOX_H_

#include <array>
#include <cstdint>

namespace tenon::drivers {

constexpr std::array<uint32_t, 4> Philox(std::array<uint32_t, 4> counter,
                                         std::array<uint32_t, 2> key) {
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xd2511f53} * counter[0];
    const uint64_t second = uint64_t{0xcd9e8d57} * counter[2];
    counter = {
        static_cast<uint32_t>(second >> 32) ^ counter[1] ^ key[0], static_cast<uint32_t>(second),
        static_cast<uint32_t>(first >> 32) ^ counter[3] ^ key[1], static_cast<uint32_t>(first)};
    key = {key[0] + 0x9e3779b9, key[1] + 0xbb67ae85};
  }
  return counter;
}

// The ABI's w(k) at the four positions that share `position`'s counter, and at that one alone.
constexpr std::array<uint32_t, 4> RandomWords(uint64_t seed, uint64_t position, uint32_t k) {
  const auto low = [](uint64_t value) { return static_cast<uint32_t>(value); };
  return Philox({low(position / 4), low(position / 4 >> 32), k, 0}, {low(seed), low(seed >> 32)});
}
constexpr uint32_t RandomWord(uint64_t seed, uint64_t position, uint32_t k) {
  return RandomWords(seed, position, k)[position % 4];
}

}  // namespace tenon::drivers

#endif  // TENON_DRIVERS_COMMON_PHILOX_H_
