// Kernels over a model's whole list of parameters, many tensors to a launch.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_MULTI_TENSOR_CUH_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_MULTI_TENSOR_CUH_

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "drivers/cuda/kernels/support/grid.cuh"
#include "drivers/cuda/kernels/support/layout.cuh"

namespace tenon::cuda {

enum Role { kGrad, kParam, kFirst, kSecond, kMaxSecond, kRoles };

// One parameter's tensors, as flat runs of elements in the same order.
struct Parameter {
  TENON_INLINE StridedSpan operator[](Role role) const {
    return {data[role], 1, data[role] != nullptr ? dtype : 0, size};
  }

  char* data[kRoles];
  char* step;
  int64_t count;
  int64_t end_chunk;  // The launch's chunks up to this parameter's last.
  int16_t dtype, size, step_dtype;
};

// kBlock threads take a chunk, and each of them this many packs.
constexpr int kPacksPerThread = 8;
template <typename T>
constexpr int64_t kChunk = int64_t{kBlock} * kPacksPerThread * kLanes<T>;

template <typename T, typename Update>
struct MultiTensorApply {
  // As many as fit in a kernel's arguments.
  static constexpr int kMost = 48;

  TENON_INLINE void operator()(int64_t thread) const {
    const int64_t chunk = thread / kBlock;
    int which = 0;
    while (chunk >= parameters[which].end_chunk) ++which;
    const Parameter& parameter = parameters[which];
    const int64_t begin = (chunk - (which > 0 ? parameters[which - 1].end_chunk : 0)) * kChunk<T>;
    const int64_t end = Smaller(begin + kChunk<T>, parameter.count);
    const int64_t first = begin + thread % kBlock * kLanes<T>;
    if (first < end) update(parameter, first, end, kBlock * kLanes<T>);
  }

  Update update;
  Parameter parameters[kMost];
};

// Updates the parameters that are computed in T.
template <typename T, typename Update>
void UpdateParameters(Call& call, const std::vector<Parameter>& parameters, const Update& update) {
  MultiTensorApply<T, Update> launch{update};
  int count = 0;
  int64_t chunks = 0;
  for (const Parameter& parameter : parameters) {
    if (Widened(parameter.dtype) != kDtypeOf<T> || parameter.count == 0) continue;
    launch.parameters[count] = parameter;
    launch.parameters[count].end_chunk = chunks += DivideUp(parameter.count, kChunk<T>);
    if (++count < launch.kMost) continue;
    ForEach(call, chunks * kBlock, launch);
    chunks = count = 0;
  }
  ForEach(call, chunks * kBlock, launch);
}

// Any order of dimensions will do if all share it. Tensors with gaps are updated in a copy.
inline Parameter ParameterOf(Call& call, const std::array<Tensor, kRoles>& tensors,
                             const Tensor& step = {}) {
  const Tensor& grad = tensors[kGrad];
  Dims order(grad.rank());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return grad.strides[a] > grad.strides[b]; });
  const Dims dense = DenseStrides(grad.shape, order);
  Parameter parameter{.step = step.data,
                      .count = grad.count(),
                      .dtype = static_cast<int16_t>(grad.dtype),
                      .size = static_cast<int16_t>(ElementSize(grad.dtype)),
                      .step_dtype = static_cast<int16_t>(step.dtype)};
  for (int role = 0; role < kRoles; ++role) {
    const Tensor& tensor = tensors[role];
    parameter.data[role] =
        tensor.HasStrides(dense) ? tensor.data : call.DenseUpdate(tensor, grad.dtype, order).data;
  }
  return parameter;
}

inline bool AllFloating(const TenonTensor* const* list, int count) {
  return std::all_of(list, list + count, [](const auto* one) { return IsFloating(one->dtype); });
}

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_MULTI_TENSOR_CUH_
