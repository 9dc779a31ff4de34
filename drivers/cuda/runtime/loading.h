// While CUDA loads a kernel, it waits for the GPU's running work, and other threads' calls wait
// with it. That work may be a stuck collective, which only those threads can abort. So the queries
// that must not block keep out of CUDA during the driver's own loads.
#ifndef TENON_DRIVERS_CUDA_RUNTIME_LOADING_H_
#define TENON_DRIVERS_CUDA_RUNTIME_LOADING_H_

#include <mutex>
#include <shared_mutex>

namespace tenon::cuda {

std::unique_lock<std::shared_timed_mutex> LockForLoad(int gpu);
// Waits out any load. For calls that would otherwise be held up with a lock that an abort needs.
std::shared_lock<std::shared_timed_mutex> LockForCall(int gpu);
// Waits out a brief load. It owns nothing during a long one, and work then counts as pending.
std::shared_lock<std::shared_timed_mutex> LockForQuery(int gpu);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_RUNTIME_LOADING_H_
