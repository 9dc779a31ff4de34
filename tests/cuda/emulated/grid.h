// What support/grid.cuh and support/team.cuh leave to the GPU. The sizes are small, so that small
// tensors reach the kernels' paths for large ones.
#ifndef TENON_TESTS_CUDA_EMULATED_GRID_H_
#define TENON_TESTS_CUDA_EMULATED_GRID_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>

#include "drivers/cuda/kernels/support/call.h"

namespace tenon::cuda {

constexpr int kWarp = 2, kBlock = 4;
constexpr int64_t kBusyThreads = 64;

template <typename T>
void AtomicAdd(T* sum, T term) {
  std::atomic_ref(*sum).fetch_add(term);
}

// Its threads are fibres, and each runs until it needs the others.
struct Team {
  struct Slot {
    char bytes[16];
  };

  template <typename T, typename Combine>
  T Reduce(T value, Combine combine) const {
    const Slot* all = Share(&value, sizeof(T));
    value = Take<T>(all[size - 1]);
    for (int i = size - 2; i >= 0; --i) value = combine(value, Take<T>(all[i]));
    return value;
  }

  template <typename T>
  T InclusiveSum(T value, T& total) const {
    const Slot* all = Share(&value, sizeof(T));
    total = 0;
    for (int i = 0; i < size; ++i) {
      total += Take<T>(all[i]);
      if (i == rank) value = total;
    }
    return value;
  }

  template <typename T>
  static T Take(const Slot& slot) {
    static_assert(sizeof(T) <= sizeof(slot));
    T value;
    std::memcpy(&value, slot.bytes, sizeof(T));
    return value;
  }
  // Every thread's value, by rank. It ends the process if another thread fails to call it too.
  const Slot* Share(const void* value, size_t bytes) const;

  int rank, size;
};

void QueueTeams(Call& call, int64_t count, int size,
                const std::function<void(const Team&, int64_t)>& body);

template <typename Body>
void ForEachInTeams(Call& call, int64_t count, int size, const Body& body) {
  static_assert(std::is_trivially_copyable_v<Body>, "a kernel gets its parameters' bytes");
  QueueTeams(call, count, size, body);
}

template <typename Body>
void ForEach(Call& call, int64_t count, const Body& body) {
  ForEachInTeams(call, count, 1, [body](const Team&, int64_t i) { body(i); });
}

}  // namespace tenon::cuda

#endif  // TENON_TESTS_CUDA_EMULATED_GRID_H_
