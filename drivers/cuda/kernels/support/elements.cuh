// How kernels read and write elements.
//
// A kernel is compiled once for each type that it computes in (float, double or int64_t), and not
// for each dtype: it learns those at run time, in branches that all its threads take alike. In
// float a thread takes eight elements at once, in 16-byte accesses wherever their address allows.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_ELEMENTS_CUH_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_ELEMENTS_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "drivers/cuda/kernels/support/tensor.h"

#define TENON_INLINE __host__ __device__ __forceinline__
#ifdef __CUDACC__
#define TENON_UNROLL _Pragma("unroll")
#define TENON_OUT_OF_LINE __host__ __device__ __noinline__
#else
#define TENON_UNROLL
#define TENON_OUT_OF_LINE
#endif
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares `lane`.
#define TENON_LANES(lane, T) TENON_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane)

// Calls function<T>(...), where T is the type that `dtype` is computed in.
#define TENON_IN_FLOATING(dtype, function, ...) \
  ((dtype) == TENON_FLOAT64 ? function<double>(__VA_ARGS__) : function<float>(__VA_ARGS__))
#define TENON_IN_REAL(dtype, function, ...)                            \
  (IsFloating(dtype) ? TENON_IN_FLOATING(dtype, function, __VA_ARGS__) \
                     : function<int64_t>(__VA_ARGS__))

namespace tenon::cuda {

template <typename T>
constexpr int kLanes = std::is_same_v<T, float> ? 8 : 1;

template <typename T>
constexpr TenonDtype kDtypeOf = std::is_same_v<T, float>    ? TENON_FLOAT32
                                : std::is_same_v<T, double> ? TENON_FLOAT64
                                                            : TENON_INT64;

template <typename T>
struct Pack {
  TENON_INLINE static Pack Of(T value) {
    Pack pack;
    TENON_LANES(i, T) pack[i] = value;
    return pack;
  }
  TENON_INLINE T& operator[](int lane) { return lanes[lane]; }
  TENON_INLINE T operator[](int lane) const { return lanes[lane]; }

  T lanes[kLanes<T>];
};

// Integers wrap around.
template <typename T>
TENON_INLINE T Plus(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
  } else {
    return a + b;
  }
}
template <typename T>
TENON_INLINE T Times(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
  } else {
    return a * b;
  }
}
// NaN if either is.
template <typename T>
TENON_INLINE T Larger(T a, T b) {
  return a > b || a != a ? a : b;
}
template <typename T>
TENON_INLINE T Smaller(T a, T b) {
  return a < b || a != a ? a : b;
}

// Float64 if any of the tensors is.
inline TenonDtype WidestOf(std::initializer_list<const TenonTensor*> tensors) {
  for (const TenonTensor* tensor : tensors) {
    if (tensor != nullptr && tensor->dtype == TENON_FLOAT64) return TENON_FLOAT64;
  }
  return TENON_FLOAT32;
}

// What is left of an integer in a narrower dtype.
TENON_INLINE int64_t Wrapped(int64_t value, TenonDtype dtype) {
  // clang-format off
  switch (dtype) {
    case TENON_BOOL: return value != 0;
    case TENON_UINT8: return static_cast<uint8_t>(value);
    case TENON_INT8: return static_cast<int8_t>(value);
    case TENON_INT16: return static_cast<int16_t>(value);
    case TENON_INT32: return static_cast<int32_t>(value);
    default: return value;
  }
  // clang-format on
}

template <typename T>
T ValueOf(const TenonScalar* scalar, TenonDtype compute) {
  if (scalar == nullptr) return 1;
  if (compute == TENON_BOOL) return scalar->real != 0;
  const T value =
      scalar->dtype == TENON_INT64 ? static_cast<T>(scalar->integer) : static_cast<T>(scalar->real);
  if constexpr (std::is_integral_v<T>) return Wrapped(value, compute);
  return value;
}

template <typename T>
TENON_OUT_OF_LINE T LoadAnyDtype(const char* at, TenonDtype dtype) {
  // clang-format off
  switch (dtype) {
    case TENON_BOOL: return static_cast<T>(*at != 0);
    case TENON_UINT8: return static_cast<T>(*reinterpret_cast<const uint8_t*>(at));
    case TENON_INT8: return static_cast<T>(*reinterpret_cast<const int8_t*>(at));
    case TENON_INT16: return static_cast<T>(*reinterpret_cast<const int16_t*>(at));
    case TENON_INT32: return static_cast<T>(*reinterpret_cast<const int32_t*>(at));
    case TENON_INT64: return static_cast<T>(*reinterpret_cast<const int64_t*>(at));
    case TENON_FLOAT16: return static_cast<T>(float(*reinterpret_cast<const __half*>(at)));
    case TENON_BFLOAT16: return static_cast<T>(float(*reinterpret_cast<const __nv_bfloat16*>(at)));
    case TENON_FLOAT32: return static_cast<T>(*reinterpret_cast<const float*>(at));
    default: return static_cast<T>(*reinterpret_cast<const double*>(at));
  }
  // clang-format on
}

// As in ATen, a 16-bit float is reached through float32, and a narrow integer through int64.
template <typename T>
TENON_OUT_OF_LINE void StoreAnyDtype(char* at, TenonDtype dtype, T value) {
  // clang-format off
  switch (dtype) {
    case TENON_BOOL: *at = value != 0; return;
    case TENON_UINT8:
    case TENON_INT8: *reinterpret_cast<int8_t*>(at) = static_cast<int64_t>(value); return;
    case TENON_INT16: *reinterpret_cast<int16_t*>(at) = static_cast<int64_t>(value); return;
    case TENON_INT32: *reinterpret_cast<int32_t*>(at) = static_cast<int64_t>(value); return;
    case TENON_INT64: *reinterpret_cast<int64_t*>(at) = static_cast<int64_t>(value); return;
    case TENON_FLOAT16: *reinterpret_cast<__half*>(at) = __half(float(value)); return;
    case TENON_BFLOAT16: *reinterpret_cast<__nv_bfloat16*>(at) = __nv_bfloat16(float(value)); return;
    case TENON_FLOAT32: *reinterpret_cast<float*>(at) = static_cast<float>(value); return;
    default: *reinterpret_cast<double*>(at) = static_cast<double>(value);
  }
  // clang-format on
}

// A pack as it lies in memory.
template <typename Stored>
struct alignas(16) AlignedPack {
  TENON_INLINE static Pack<float> Load(const char* at) {
    const AlignedPack stored = *reinterpret_cast<const AlignedPack*>(at);
    Pack<float> pack;
    TENON_LANES(i, float) pack[i] = static_cast<float>(stored.lanes[i]);
    return pack;
  }
  TENON_INLINE static void Store(char* at, const Pack<float>& pack) {
    AlignedPack stored;
    TENON_LANES(i, float) stored.lanes[i] = static_cast<Stored>(pack[i]);
    *reinterpret_cast<AlignedPack*>(at) = stored;
  }

  Stored lanes[kLanes<float>];
};

// Evenly spaced elements of a real dtype.
struct StridedSpan {
  // Absent for an absent tensor.
  static StridedSpan Of(const Tensor& tensor, int64_t step = 1) {
    return {tensor.data, step, tensor.dtype, static_cast<int32_t>(ElementSize(tensor.dtype))};
  }
  // Along a vector.
  static StridedSpan Along(const Tensor& vector) {
    return Of(vector, vector ? vector.strides[0] : 0);
  }

  TENON_INLINE explicit operator bool() const { return dtype != 0; }
  // The span that starts `offset` elements, not steps, further on.
  TENON_INLINE StridedSpan From(int64_t offset) const {
    return {data + offset * size, step, dtype, size};
  }
  TENON_INLINE char* AddressOf(int64_t i) const { return data + i * step * size; }

  template <typename T>
  TENON_INLINE T Get(int64_t i = 0) const {
    if constexpr (!std::is_same_v<T, bool>) {
      if (dtype == kDtypeOf<T>) return *reinterpret_cast<const T*>(AddressOf(i));
    }
    return LoadAnyDtype<T>(AddressOf(i), dtype);
  }
  template <typename T>
  TENON_INLINE void Put(int64_t i, T value) const {
    if (dtype == kDtypeOf<T>) {
      *reinterpret_cast<T*>(AddressOf(i)) = value;
    } else {
      StoreAnyDtype(AddressOf(i), dtype, value);
    }
  }

  // The pack of elements from `first`. Its lanes at and past `end` hold no particular value.
  template <typename T>
  TENON_INLINE Pack<T> Read(int64_t first, int64_t end) const {
    if constexpr (kLanes<T> > 1) {
      if (IsAlignedPack(first, end)) {
        if (dtype == TENON_BFLOAT16) return AlignedPack<__nv_bfloat16>::Load(AddressOf(first));
        if (dtype == TENON_FLOAT32) return AlignedPack<float>::Load(AddressOf(first));
        if (dtype == TENON_FLOAT16) return AlignedPack<__half>::Load(AddressOf(first));
      }
      if (step == 0) return Pack<T>::Of(Get<T>());
    }
    Pack<T> pack;
    TENON_LANES(i, T)
    pack[i] = first + i < end ? LoadAnyDtype<T>(AddressOf(first + i), dtype) : T(0);
    return pack;
  }
  template <typename T>
  TENON_INLINE void Write(int64_t first, int64_t end, const Pack<T>& pack) const {
    if constexpr (kLanes<T> > 1) {
      if (IsAlignedPack(first, end)) {
        if (dtype == TENON_BFLOAT16)
          return AlignedPack<__nv_bfloat16>::Store(AddressOf(first), pack);
        if (dtype == TENON_FLOAT32) return AlignedPack<float>::Store(AddressOf(first), pack);
        if (dtype == TENON_FLOAT16) return AlignedPack<__half>::Store(AddressOf(first), pack);
      }
    }
    TENON_LANES(i, T) {
      if (first + i < end) StoreAnyDtype(AddressOf(first + i), dtype, pack[i]);
    }
  }
  TENON_INLINE bool IsAlignedPack(int64_t first, int64_t end) const {
    return step == 1 && end - first >= kLanes<float> &&
           reinterpret_cast<uintptr_t>(AddressOf(first)) % 16 == 0;
  }

  char* data;
  int64_t step;
  TenonDtype dtype;
  int32_t size;
};

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_ELEMENTS_CUH_
