// Attention's dropout, without a mask of all the weights.
//
// scaled_dot_product_attention must drop the weights that torch's math backend drops, and leave the
// generator where that leaves it, or a resumed run would draw other numbers. The math backend calls
// bernoulli_ on a bool tensor [B,H,L,S], and what that gives depends on its route. In a graph that
// Inductor compiles to C++, it gets Inductor's numbers instead.
#ifndef TENON_OPS_ATTENTION_DROPOUT_H_
#define TENON_OPS_ATTENTION_DROPOUT_H_

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

#include "drivers/common/attention.h"
#include "ops/attention/twister.h"

namespace tenon::attention {

enum class Coins {
  kPhilox,    // As the ABI defines them. An attention kernel tosses these itself.
  kTwister,   // The CPU's kernel's, which come only in order.
  kInductor,  // Those of its C++ code, from InductorSeed(). They leave the generator alone.
  kOpaque,    // Any others, such as a named kernel's. The whole mask is drawn, a byte for a weight.
};
// Those that the math backend would get here and now.
Coins CoinsOfMathBackend(c10::Device device);

using Scores = std::array<int64_t, 4>;  // [B,H,L,S]

struct Dropout {
  // Moves the device's generator on, and leaves in `seed` and `offset` where it was.
  void Draw(const Scores& scores);
  // For the backward pass, which has no seed from Inductor even if the forward pass had.
  void Recall();

  double keep;
  Coins coins;
  at::Tensor seed, offset;  // int64 of no dimensions, on the device.
  at::Tensor kept;          // The whole mask, if it is at hand.
};

// The mask of a dropout that has been drawn, some queries at a time.
class KeptWeights {
 public:
  KeptWeights(Dropout dropout, const Scores& scores);

  // [B,H,queries,S]. Each range must begin where the one before it ended.
  at::Tensor Next(drivers::Range queries);

 private:
  // These give [runs, length]. Run r starts at the weight r * L * S + first.
  at::Tensor FromPhilox(int64_t runs, int64_t first, int64_t length) const;
  at::Tensor FromCpu(int64_t runs, int64_t first, int64_t length);

  Dropout dropout_;
  Scores scores_;
  uint64_t seed_ = 0, offset_ = 0;
  std::vector<Twister> twisters_;  // One for each run.
};

}  // namespace tenon::attention

#endif  // TENON_OPS_ATTENTION_DROPOUT_H_
