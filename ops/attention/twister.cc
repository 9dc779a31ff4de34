#include "ops/attention/twister.h"

#include <algorithm>
#include <cmath>

namespace tenon::attention {
namespace {

constexpr int64_t kMiddle = 397;

uint32_t Twisted(uint32_t word, uint32_t next, uint32_t middle) {
  const uint32_t joined = (word & 0x80000000) | (next & 0x7fffffff);
  return middle ^ (joined >> 1) ^ (-(next & 1) & 0x9908b0df);
}

uint32_t Tempered(uint32_t word) {
  word ^= word >> 11;
  word ^= (word << 7) & 0x9d2c5680;
  word ^= (word << 15) & 0xefc60000;
  return word ^ (word >> 18);
}

}  // namespace

int64_t Twister::Ready(int64_t most) {
  if (used_ == kCoins) {
    uint32_t* x = state_.data();
    constexpr int64_t kWrap = kWords - kMiddle, kLast = kWords - 1;
    for (int64_t i = 0; i < kWrap; ++i) x[i] = Twisted(x[i], x[i + 1], x[i + kMiddle]);
    for (int64_t i = kWrap; i < kLast; ++i) x[i] = Twisted(x[i], x[i + 1], x[i - kWrap]);
    x[kLast] = Twisted(x[kLast], x[0], x[kMiddle - 1]);
    used_ = 0;
  }
  return std::min(most, kCoins - used_);
}

void Twister::Toss(double chance, uint8_t* out, int64_t count) {
  // A coin is a fraction of 53 bits: the low 21 of its first word, and then its second word.
  const auto threshold = static_cast<uint64_t>(std::ceil(chance * 0x1p53));
  const auto high = static_cast<int32_t>(threshold >> 32);
  const auto low = static_cast<uint32_t>(threshold);
  while (count > 0) {
    const int64_t ready = Ready(count);
    const uint32_t* words = &state_[2 * used_];
    const auto first = [&](int64_t i) -> int32_t { return Tempered(words[2 * i]) & 0x1fffff; };
    int32_t ties = 0;
    for (int64_t i = 0; i < ready; ++i) {
      const int32_t top = first(i);
      ties |= top == high;
      out[i] = top < high;
    }
    for (int64_t i = 0; ties != 0 && i < ready; ++i) {
      if (first(i) == high) out[i] = Tempered(words[2 * i + 1]) < low;
    }
    used_ += ready;
    out += ready;
    count -= ready;
  }
}

void Twister::Skip(int64_t count) {
  while (count > 0) {
    const int64_t ready = Ready(count);
    used_ += ready;
    count -= ready;
  }
}

}  // namespace tenon::attention
