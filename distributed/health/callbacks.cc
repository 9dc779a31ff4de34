#include "distributed/health/callbacks.h"

#include <c10/util/Exception.h>

namespace tenon {
namespace {

constexpr int kMostThreads = 64;

}  // namespace

void Callbacks::Add(Task callback) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back(std::move(callback));
  if (threads_ == 0) AddThread();
}

void Callbacks::Unblock() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(moved_, false) && !queue_.empty() && threads_ < kMostThreads) AddThread();
}

void Callbacks::AddThread() {
  try {
    spawn_([this] { Serve(); });
    ++threads_;
  } catch (const c10::Error& error) {
    TORCH_WARN_ONCE("A future of a process group must wait. ", error.msg());  // For Unblock.
  }
}

void Callbacks::Serve() {
  std::unique_lock lock(mutex_);
  while (!queue_.empty()) {
    Task callback = std::move(queue_.front());
    queue_.pop_front();
    moved_ = true;
    lock.unlock();
    std::exchange(callback, nullptr)();
    lock.lock();
  }
  --threads_;
}

}  // namespace tenon
