// Shares tasks among threads that each need working memory of their own.
#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_WORKERS_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_WORKERS_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "drivers/common/dtypes.h"
#include "drivers/common/error.h"
#include "drivers/host/kernels/support/matrices.h"
#include "drivers/host/runtime/parallel.h"

namespace tenon::host {

// The dtypes that the host's kernels take. They compute in float32.
inline bool IsAbsentOrFloat(const TenonTensor* tensor) {
  return tensor == nullptr || tensor->dtype == TENON_FLOAT32 || drivers::IsHalf(tensor->dtype);
}

// Carves float32 matrices out of one worker's memory. Each row is whole cache lines.
// With no memory it only measures them.
class Workspace {
 public:
  explicit Workspace(char* memory = nullptr) : memory_(memory) {}

  Matrices Take(int64_t rows, int64_t columns) {
    char* data = memory_ != nullptr ? memory_ + bytes_ : nullptr;
    const int64_t pitch = PaddedPitch(CeilingOf(columns, 16) * 16);
    bytes_ += rows * pitch * sizeof(float);
    return {data, TENON_FLOAT32, 1, rows, columns, 0, pitch, 1};
  }
  uint64_t bytes() const { return bytes_; }

 private:
  char* memory_;
  uint64_t bytes_ = 0;
};

inline float* Row(const Matrices& matrix, int64_t row = 0) {
  return reinterpret_cast<float*>(matrix.data) + row * matrix.row_stride;
}

// The core frees scratch memory only when the kernel returns, so a loop takes it through this.
class Scratch {
 public:
  Scratch(const TenonCore* core, const TenonLaunch* launch) : core_(core), launch_(launch) {}

  // May overlap what it gave before.
  char* Take(uint64_t bytes) {
    if (bytes > bytes_) {
      drivers::CheckCore(core_->scratch(launch_, bytes, &buffer_));
      bytes_ = bytes;
    }
    return static_cast<char*>(buffer_.address);
  }

 private:
  const TenonCore* core_;
  const TenonLaunch* launch_;
  TenonBuffer buffer_{sizeof(TenonBuffer)};
  uint64_t bytes_ = 0;
};

// Each thread makes a Worker(Workspace&, problem), and calls its Run(task) until none is left.
// Tasks are taken in turn, since they may differ in size.
template <typename Worker, typename Problem>
void RunWorkers(const TenonCore* core, Scratch& scratch, int64_t tasks, const Problem& problem,
                int64_t most_threads = INT64_MAX) {
  Workspace measure;
  static_cast<void>(Worker(measure, problem));
  const int64_t workers = std::min<int64_t>({tasks, core->thread_count(), most_threads});
  char* memory = scratch.Take(workers * measure.bytes());
  std::atomic<int64_t> next = 0;
  ParallelFor(core, workers, 1, [&](int64_t begin, int64_t /*end*/) {
    Workspace workspace(memory + begin * measure.bytes());
    Worker worker(workspace, problem);
    for (int64_t task = next++; task < tasks; task = next++) worker.Run(task);
  });
}

template <typename Worker, typename Problem>
void RunWorkers(const TenonCore* core, const TenonLaunch* launch, int64_t tasks,
                const Problem& problem) {
  Scratch scratch(core, launch);
  RunWorkers<Worker>(core, scratch, tasks, problem);
}

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_WORKERS_H_
