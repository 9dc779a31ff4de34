// The general kernel for sums of products: matmul, convolution, and the steps of attention.
#ifndef TENON_PORTABLE_GENERAL_CONTRACT_H_
#define TENON_PORTABLE_GENERAL_CONTRACT_H_

#include <array>
#include <optional>

#include "portable/general/operand.h"

namespace tenon::portable {

// One index of the sum, and the stride that it has in each tensor.
struct Axis {
  int64_t size = 1, a = 0, b = 0, out = 0, bias = 0;
  Triple window{};  // How far it moves each of the window's coordinates.
};

// An element of b counts as 0 unless its three coordinates, which start at `origin`, lie in
// [0, extent). That pads a convolution's input.
struct Window {
  Triple origin, extent;
};

// out[batch, m, n] = alpha * (the sum over k of a[batch, m, k] * b[batch, k, n]) + beta * bias.
// The views give only a first element and a dtype. Axes are listed from the outermost, and without
// a window n and k have just their last.
struct Contraction {
  View out, a, b;
  View bias;  // Optional, and may be `out`.
  double alpha = 1, beta = 1;
  std::array<Axis, 3> batch;
  Axis m;
  std::array<Axis, 4> n, k;
  std::optional<Window> window;
};
void Contract(Call& call, const Contraction& contraction);

// For views of one rank, with up to three batch dimensions. `a`, `b` and `bias` may have size 1 in
// those.
void MatrixProduct(Call& call, const View& out, const View& a, const View& b, double alpha = 1,
                   const View& bias = {}, double beta = 1);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_GENERAL_CONTRACT_H_
