// The transforms of Winograd's F(2x2, 3x3), which makes a square of 2 by 2 results of a convolution
// from 16 products where the definition takes 36:
//
//   result square = Result(sum over channels of Input(4 by 4 pixels) * Weight(3 by 3 taps))
//
// The factors are only 1, -1 and 1/2, and no output depends on a pixel outside its own window. The
// larger squares, which would save more, have neither property.
#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_WINOGRAD_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_WINOGRAD_H_

#include <cstdint>

namespace tenon::host {

struct Winograd {
  static constexpr int kPoints = 16;
  // A value at this point of a transformed square goes to all four results.
  static constexpr int kCommonPoint = 5;

  // Maps one square to another. Each is a pointer for each of its places, in row-major order, to
  // that place's channels. Those are read and written up to the next multiple of 8.
  using Transform = void (*)(float* const* to, const float* const* from, int64_t channels);

  Transform input;        // From 4 by 4 to 4 by 4.
  Transform weight;       // From 3 by 3 to 4 by 4.
  Transform result;       // From 4 by 4 to 2 by 2.
  Transform grad_result;  // The transpose of `result`.
  Transform grad_weight;  // The transpose of `weight`.
};

const Winograd& WinogradTransforms();

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_WINOGRAD_H_
