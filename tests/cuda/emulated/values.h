// The dtypes of cuBLASLt and NCCL.
#ifndef TENON_TESTS_CUDA_EMULATED_VALUES_H_
#define TENON_TESTS_CUDA_EMULATED_VALUES_H_

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <library_types.h>

#include <cstdint>

// Calls body(T()) with the type of a dtype.
template <typename Body>
void WithType(cudaDataType type, Body body) {
  // clang-format off
  switch (type) {
    case CUDA_R_8I: return body(static_cast<int8_t>(0));
    case CUDA_R_8U: return body(static_cast<uint8_t>(0));
    case CUDA_R_32I: return body(static_cast<int32_t>(0));
    case CUDA_R_64I: return body(static_cast<int64_t>(0));
    case CUDA_R_16F: return body(static_cast<__half>(0));
    case CUDA_R_16BF: return body(static_cast<__nv_bfloat16>(0));
    case CUDA_R_32F: return body(static_cast<float>(0));
    default: return body(static_cast<double>(0));
  }
  // clang-format on
}

inline int64_t SizeOf(cudaDataType type) {
  int64_t size = 0;
  WithType(type, [&](auto value) { size = sizeof(value); });
  return size;
}

#endif  // TENON_TESTS_CUDA_EMULATED_VALUES_H_
