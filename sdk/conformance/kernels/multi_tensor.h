// What the checks of the kernels that take lists of tensors share.
#ifndef TENON_SDK_CONFORMANCE_KERNELS_MULTI_TENSOR_H_
#define TENON_SDK_CONFORMANCE_KERNELS_MULTI_TENSOR_H_

#include <vector>

#include "sdk/conformance/test_case.h"

namespace tenon::conformance {

using TensorList = std::vector<const TenonTensor*>;

inline const Tensor* At(const TensorList& list, int i) {
  return list.empty() ? nullptr : static_cast<const Tensor*>(list[i]);
}

inline const TenonTensor* const* DataOrNull(const TensorList& list) {
  return list.empty() ? nullptr : list.data();
}

// Now and then more tensors than one launch of a multi-tensor kernel takes.
inline int AnyCount(TestCase& test) { return test.OneIn(16) ? 130 : test.Between(1, 3); }

inline Shape ShapeAmong(TestCase& test, int count) {
  return count > 3 ? Shape{test.Between(1, 9)} : test.AnyShape(0);
}

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_KERNELS_MULTI_TENSOR_H_
