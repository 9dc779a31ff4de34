// Threads that work on one row together: a single thread, a warp or a block.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_TEAM_CUH_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_TEAM_CUH_

#include "drivers/cuda/kernels/support/elements.cuh"
#include "drivers/cuda/kernels/support/grid.cuh"

#ifdef __CUDACC__

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>

namespace tenon::cuda {

// Every thread of a team must make the same calls of Reduce and InclusiveSum.
struct Team {
  // Every thread gets the result. `combine` must be associative and commutative.
  template <typename T, typename Combine>
  __device__ T Reduce(T value, Combine combine) const {
    if (size == kWarp) {
      __shared__ typename cub::WarpReduce<T>::TempStorage warps[kBlock / kWarp];
      value = cub::WarpReduce<T>(warps[threadIdx.x / kWarp]).Reduce(value, combine);
      __syncwarp();
      return cub::ShuffleIndex<kWarp>(value, 0, ~0U);
    }
    if (size == kBlock) {
      __shared__ typename cub::BlockReduce<T, kBlock>::TempStorage block;
      __shared__ T result;
      value = cub::BlockReduce<T, kBlock>(block).Reduce(value, combine);
      if (rank == 0) result = value;  // Only the first thread has it.
      __syncthreads();
      value = result;
      __syncthreads();
    }
    return value;
  }

  template <typename T>
  __device__ T InclusiveSum(T value, T& total) const {
    T sum = total = value;
    if (size == kWarp) {
      __shared__ typename cub::WarpScan<T>::TempStorage warps[kBlock / kWarp];
      cub::WarpScan<T>(warps[threadIdx.x / kWarp]).InclusiveSum(value, sum, total);
      __syncwarp();
    } else if (size == kBlock) {
      __shared__ typename cub::BlockScan<T, kBlock>::TempStorage block;
      cub::BlockScan<T, kBlock>(block).InclusiveSum(value, sum, total);
      __syncthreads();
    }
    return sum;
  }

  int rank, size;
};

template <typename Body>
__global__ void __launch_bounds__(kBlock)
    RunTeams(int64_t count, int size, const __grid_constant__ Body body) {
  const Team team{static_cast<int>(threadIdx.x) % size, size};
  const int64_t per_block = kBlock / size, teams = gridDim.x * per_block;
  for (int64_t i = blockIdx.x * per_block + threadIdx.x / size; i < count; i += teams) {
    body(team, i);
  }
}

// Queues body(team, i) for each i below `count`, on teams of 1, kWarp or kBlock threads.
template <typename Body>
void ForEachInTeams(Call& call, int64_t count, int size, const Body& body) {
  static_cast<void>(kListed<RunTeams<Body>>);
  Launch(call, RunTeams<Body>, count * size, count, size, body);
}

}  // namespace tenon::cuda

#endif  // __CUDACC__

// The first element of each pack below `end` that this thread takes.
// NOLINTBEGIN(bugprone-macro-parentheses): it declares `first`.
#define TENON_OWN_PACKS(first, team, T, end) \
  for (int64_t first = (team).rank * kLanes<T>; first < (end); first += (team).size * kLanes<T>)
// NOLINTEND(bugprone-macro-parentheses)

namespace tenon::cuda {

// The size of team for a row of this many pieces of work.
constexpr int TeamFor(int64_t pieces) {
  if (pieces <= 2) return 1;
  return pieces <= 4 * kWarp ? kWarp : kBlock;
}

// ForEachInTeams, with a team for each of body.rows.
template <typename T, typename Body>
void ForEachRow(Call& call, const Body& body) {
  ForEachInTeams(call, body.rows.starts.Count(), TeamFor(DivideUp(body.rows.length, kLanes<T>)),
                 body);
}

struct Adds {
  template <typename T>
  TENON_INLINE T operator()(T a, T b) const {
    return Plus(a, b);
  }
};

struct TakesLarger {
  template <typename T>
  TENON_INLINE T operator()(T a, T b) const {
    return Larger(a, b);
  }
};

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_TEAM_CUH_
