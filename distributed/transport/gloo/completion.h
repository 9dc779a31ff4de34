// A callback that runs when its last owner lets go, but never under a lock or inside another.
#ifndef TENON_DISTRIBUTED_TRANSPORT_GLOO_COMPLETION_H_
#define TENON_DISTRIBUTED_TRANSPORT_GLOO_COMPLETION_H_

#include <deque>
#include <functional>
#include <utility>

namespace tenon {

class Completion {
 public:
  // This thread's callbacks wait until its outermost Deferral ends.
  class Deferral {
   public:
    Deferral() { ++depth_; }
    Deferral(const Deferral&) = delete;
    Deferral& operator=(const Deferral&) = delete;
    // NOLINTNEXTLINE(bugprone-exception-escape): the callbacks throw nothing.
    ~Deferral() {
      for (; depth_ == 1 && !due_.empty(); due_.pop_front()) std::exchange(due_.front(), nullptr)();
      --depth_;
    }
  };

  explicit Completion(std::function<void()> callback) : callback_(std::move(callback)) {}
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): only if a few bytes cannot be allocated.
  ~Completion() {
    const Deferral deferral;
    due_.push_back(std::move(callback_));
  }

 private:
  static inline thread_local int depth_ = 0;
  static inline thread_local std::deque<std::function<void()>> due_;

  std::function<void()> callback_;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_GLOO_COMPLETION_H_
