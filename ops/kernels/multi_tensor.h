// For the kernels that update many tensors in one launch.
#ifndef TENON_OPS_KERNELS_MULTI_TENSOR_H_
#define TENON_OPS_KERNELS_MULTI_TENSOR_H_

#include <vector>

#include "ops/kernels/common.h"

namespace tenon {

using Tensors = std::vector<Tensor>;

inline bool CanUpdate(const Tensor& tensor) {
  return IsIn(tensor.scalar_type(), kFloats) && Writable(tensor);
}

// Describes the entries of lists that go with `leaders`, but for empty ones: a shard may be.
class Lists {
 public:
  Lists(KernelCall& call, const Tensors& leaders) : call_(call) {
    for (size_t i = 0; i < leaders.size(); ++i) {
      if (leaders[i].numel() > 0) places_.push_back(i);
    }
  }

  int32_t count() const { return places_.size(); }
  // Null for an empty list.
  const TenonTensor* const* Describe(const Tensors& list,
                                     decltype(&KernelCall::Out) as = &KernelCall::Out) {
    if (list.empty()) return nullptr;
    auto* described = call_.Keep<const TenonTensor*>(nullptr, count());
    for (int32_t i = 0; i < count(); ++i) described[i] = (call_.*as)(list[places_[i]]);
    return described;
  }

 private:
  KernelCall& call_;
  std::vector<size_t> places_;
};

}  // namespace tenon

#endif  // TENON_OPS_KERNELS_MULTI_TENSOR_H_
