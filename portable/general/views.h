// Views that the portable kernels take, beyond those of drivers::Tensor. One of an absent view is
// absent.
#ifndef TENON_PORTABLE_GENERAL_VIEWS_H_
#define TENON_PORTABLE_GENERAL_VIEWS_H_

#include <algorithm>

#include "portable/runtime/call.h"

namespace tenon::portable {

inline Dims With(Dims dims, int dim, int64_t value) {
  dims[dim] = value;
  return dims;
}

inline Dims Inserted(Dims dims, int dim, int64_t value) {
  dims.push_back(value);
  std::rotate(dims.begin() + dim, dims.end() - 1, dims.end());
  return dims;
}

// With a new dimension at `dim`.
inline View Unsqueezed(const View& view, int dim, int64_t size = 1, int64_t stride = 0) {
  if (!view) return view;
  return view.As(Inserted(view.shape, dim, size), Inserted(view.strides, dim, stride));
}

// With `dim` as two dimensions, the first of them of size `outer`.
inline View Split(const View& view, int dim, int64_t outer) {
  if (!view) return view;
  const int64_t inner = view.shape[dim] / outer;
  return Unsqueezed(view.Narrowed(dim, 0, inner), dim, outer, inner * view.strides[dim]);
}

// The start of each line along `dim`. As a Ref, it lets the code walk that line itself.
inline View Starts(const View& view, int dim) { return view.Narrowed(dim, 0, 1); }

// With a last dimension for the real and imaginary parts. It has size 1 for a real view.
inline View Parts(const View& view) {
  if (!drivers::IsComplex(view.dtype)) return Unsqueezed(view, view.rank());
  return Unsqueezed(view.Part(0), view.rank(), 2, 1);
}

// Parts, as integers of the same size. Those move unchanged, even on a device with no float64.
inline View Bits(const View& view) {
  View bits = Parts(view);
  const int64_t size = drivers::ElementSize(bits.dtype);
  bits.dtype = size == 1   ? TENON_UINT8
               : size == 2 ? TENON_INT16
               : size == 4 ? TENON_INT32
                           : TENON_INT64;
  return bits;
}

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_GENERAL_VIEWS_H_
