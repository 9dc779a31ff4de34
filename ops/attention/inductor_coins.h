// The dropout of the C++ code that Inductor generates: a Philox counter for each element.
#ifndef TENON_OPS_ATTENTION_INDUCTOR_COINS_H_
#define TENON_OPS_ATTENTION_INDUCTOR_COINS_H_

#include <cstdint>

namespace tenon::attention {

// Whether each of `count` elements from `first` on is kept. Inductor has 32 bits of both numbers.
void TossAsInductor(uint32_t seed, uint32_t first, float dropped, uint8_t* out, int64_t count);

}  // namespace tenon::attention

#endif  // TENON_OPS_ATTENTION_INDUCTOR_COINS_H_
