// NCCL is loaded at the first group, so that the device works without it.
#ifndef TENON_DRIVERS_CUDA_COLLECTIVES_NCCL_LIBRARY_H_
#define TENON_DRIVERS_CUDA_COLLECTIVES_NCCL_LIBRARY_H_

#include <nccl.h>

namespace tenon::cuda {

// clang-format off
#define TENON_NCCL_FUNCTIONS(X)                                                         \
  X(ncclGetVersion) X(ncclGetErrorString) X(ncclGetLastError) X(ncclGetUniqueId)        \
  X(ncclCommInitRankConfig) X(ncclCommGetAsyncError) X(ncclCommFinalize)                \
  X(ncclCommDestroy) X(ncclCommAbort) X(ncclGroupStart) X(ncclGroupEnd) X(ncclSend)     \
  X(ncclRecv) X(ncclAllReduce) X(ncclAllGather) X(ncclReduceScatter) X(ncclBroadcast) \
  X(ncclCommSplit)
// clang-format on

struct NcclLibrary {
#define TENON_MEMBER(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  TENON_NCCL_FUNCTIONS(TENON_MEMBER)
#undef TENON_MEMBER
};

// Throws an Error with TENON_DECLINED that says why there is no usable NCCL.
const NcclLibrary& Nccl();

// Throws an Error that names `what`, unless `result` is a success or ncclInProgress.
void CheckNccl(ncclResult_t result, const char* what);
#define TENON_NCCL(function, ...) \
  ::tenon::cuda::CheckNccl(::tenon::cuda::Nccl().function(__VA_ARGS__), #function)

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COLLECTIVES_NCCL_LIBRARY_H_
