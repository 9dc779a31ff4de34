// The coins that ATen's bernoulli_ tosses on the CPU: a Mersenne Twister (Matsumoto and Nishimura,
// 1998), two words for each. Unlike ATen's, this one works a whole state at a time, and can skip.
#ifndef TENON_OPS_ATTENTION_TWISTER_H_
#define TENON_OPS_ATTENTION_TWISTER_H_

#include <array>
#include <cstdint>

namespace tenon::attention {

class Twister {
 public:
  static constexpr int64_t kWords = 624;

  // Of an engine that has given no word yet.
  explicit Twister(const std::array<uint32_t, kWords>& state) : state_(state) {}

  // Each of `out` is 1 with probability `chance`, and otherwise 0.
  void Toss(double chance, uint8_t* out, int64_t count);
  void Skip(int64_t count);

 private:
  static constexpr int64_t kCoins = kWords / 2;

  // How many coins the state has left, which is at least one, up to `most`.
  int64_t Ready(int64_t most);

  std::array<uint32_t, kWords> state_;
  int64_t used_ = kCoins;
};

}  // namespace tenon::attention

#endif  // TENON_OPS_ATTENTION_TWISTER_H_
