#include "drivers/host/collectives/communicator.h"

#include <utility>

namespace tenon::host {

Communicator::Communicator(const TenonCore* core, const TenonGroup& group, bool single_copy)
    : core_(core),
      shared_(std::make_shared<SharedMemory>(core, group, single_copy)),
      runner_(*shared_),
      exchanges_(core, shared_) {}

void Communicator::CheckUsable() const {
  if (inherited()) {
    throw Error(TENON_INVALID, "group ", shared_->name(), " cannot be used in a forked child");
  }
}

void Communicator::Submit(const TenonLaunch& launch, Collective collective, bool may_block) {
  CheckUsable();
  std::unique_lock lock(mutex_);
  shared_->ThrowIfFailed();
  if (caller_is_running_) {
    throw Error(TENON_INVALID, collective.call.name.collective, " was called on group ",
                shared_->name(),
                " from a signal handler or another thread while an earlier call was waiting");
  }
  Completions earlier = launch.stream->Pending();
  if (may_block && queue_.empty() && earlier.empty()) {
    caller_is_running_ = true;
    lock.unlock();
    const std::optional<Error> failure = Run(collective, launch.label, {}, core_);
    caller_is_running_ = false;
    if (failure) throw Error(*failure);
    return;
  }
  if (!thread_.joinable()) thread_ = StartThread("tenon-group", [this] { Serve(); });
  auto completion = std::make_shared<Completion>(Completion::Queue{shared_->id(), this}, ++queued_);
  queue_.push_back({std::move(collective), launch.label, std::move(earlier), completion});
  launch.stream->Add({std::move(completion)});
  lock.unlock();
  wanted_.notify_one();
}

void Communicator::Submit(const TenonLaunch& launch, const TenonExchange& call) {
  CheckUsable();
  exchanges_.Submit(launch, call);
}

std::optional<Error> Communicator::Run(const Collective& collective, const char* label,
                                       const Completions& earlier, const TenonCore* caller) {
  try {
    for (const auto& completion : earlier) {
      do {
        shared_->ThrowIfFailed();
      } while (!completion->WaitUntil(Clock::now() + kPollInterval));
    }
    shared_->ThrowIfFailed();
    if (MayFollow(earlier)) runner_.Run(collective, caller);
    return std::nullopt;
  } catch (const std::exception& error) {
    return shared_->FailCall(collective.call.name, label, error);
  }
}

void Communicator::Serve() {
  std::unique_lock lock(mutex_);
  for (;;) {
    wanted_.wait(lock, [this] { return !queue_.empty() || closing_; });
    if (queue_.empty()) return;
    const Queued next = std::move(queue_.front());
    lock.unlock();
    const std::optional<Error> failure =
        Run(next.collective, next.label.c_str(), next.earlier, nullptr);
    lock.lock();
    queue_.pop_front();
    next.completion->Finish(failure);
  }
}

void Communicator::Abort(const char* reason) {
  if (inherited()) return;
  shared_->Fail(Error(TENON_FAILED, "group ", shared_->name(), " was aborted: ", reason));
}

void Communicator::Close() {
  shared_->Fail(Error(TENON_FAILED, "group ", shared_->name(), " was destroyed"));
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wanted_.notify_one();
  if (thread_.joinable()) thread_.join();
  exchanges_.Close();
}

}  // namespace tenon::host
