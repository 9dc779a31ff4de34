// What the checks of the kernels that add along dimensions share.
#ifndef TENON_SDK_CONFORMANCE_KERNELS_REDUCTION_H_
#define TENON_SDK_CONFORMANCE_KERNELS_REDUCTION_H_

#include <vector>

#include "sdk/conformance/test_case.h"

namespace tenon::conformance {

// Row-major indices into `shape`, in one list for each element of `kept`, which has size 1 where
// the lists run.
inline std::vector<Shape> Groups(const Shape& shape, const Shape& kept) {
  std::vector<Shape> groups(Count(kept));
  for (int64_t i = 0; i < Count(shape); ++i) {
    Shape at = Coordinates(i, shape);
    for (size_t dim = 0; dim < at.size(); ++dim) at[dim] %= kept[dim];
    groups[IndexOf(at, kept)].push_back(i);
  }
  return groups;
}

inline std::vector<Shape> Lines(const Shape& shape, int dim) {
  Shape kept = shape;
  kept[dim] = 1;
  return Groups(shape, kept);
}

// Allows for adding the terms one by one.
inline Tolerance SumTolerance(TenonDtype dtype, int64_t terms) {
  return {Widened(dtype), 64.0L + 2 * terms};
}

inline Number Plus(Number a, Number b, TenonDtype dtype) {
  if (!IsWhole(dtype)) return a + b;
  const uint64_t wrapped = static_cast<int64_t>(a.real());
  return static_cast<int64_t>(wrapped + static_cast<int64_t>(b.real()));
}

inline TenonDtype SumDtype(TestCase& test, TenonDtype dtype) {
  return IsWhole(dtype) ? TENON_INT64 : test.Pick({dtype, Widened(dtype)});
}

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_KERNELS_REDUCTION_H_
