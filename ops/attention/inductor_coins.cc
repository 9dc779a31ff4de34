#include "ops/attention/inductor_coins.h"

#include "drivers/common/philox.h"

namespace tenon::attention {

void TossAsInductor(uint32_t seed, uint32_t first, float dropped, uint8_t* out, int64_t count) {
  // The float just below 2^-31, so that no fraction rounds to 1.
  constexpr float kUnit = 0x1.fffffep-32F;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t word =
        drivers::Philox({first + static_cast<uint32_t>(i), 0, 0, 0}, {seed, 0})[0];
    out[i] = static_cast<float>(static_cast<int32_t>(word & 0x7fffffff)) * kUnit > dropped;
  }
}

}  // namespace tenon::attention
