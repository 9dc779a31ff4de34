// Runs the callbacks of futures, in order and on one thread, however many there are. A callback may
// wait for a later future, so more threads join in while the queue stands still.
#ifndef TENON_DISTRIBUTED_HEALTH_CALLBACKS_H_
#define TENON_DISTRIBUTED_HEALTH_CALLBACKS_H_

#include <deque>
#include <functional>
#include <mutex>
#include <utility>

namespace tenon {

class Callbacks {
 public:
  using Task = std::function<void()>;

  // `spawn` starts a thread, which this object must outlive.
  explicit Callbacks(std::function<void(Task)> spawn) : spawn_(std::move(spawn)) {}

  void Add(Task callback);
  // Call it at intervals. It adds a thread if no callback has begun since the last call.
  void Unblock();

 private:
  void AddThread();
  void Serve();

  const std::function<void(Task)> spawn_;
  std::mutex mutex_;
  std::deque<Task> queue_;
  int threads_ = 0;
  bool moved_ = false;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_HEALTH_CALLBACKS_H_
