// What torch holds of a call: the jobs that it became, and its results.
#ifndef TENON_DISTRIBUTED_WORK_H_
#define TENON_DISTRIBUTED_WORK_H_

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <utility>
#include <vector>

#include "distributed/channel/channel.h"

namespace tenon {

class TenonWork final : public c10d::Work {
 public:
  using Future = c10::ivalue::Future;

  TenonWork(int rank, c10d::OpType type) : Work(rank, type) {}

  // A batch's work exists before its jobs do, and is open until it has them all.
  void set_open(bool open) { open_ = open; }
  void Add(const std::shared_ptr<Channel>& channel, std::shared_ptr<Job> job) {
    collectives_ = channel->collectives;
    parts_.push_back({channel->watchdog, std::move(job)});
  }
  void AddResult(const at::Tensor& tensor) {
    if (tensor.defined()) results_.push_back(tensor);
  }

  bool isCompleted() override {
    return !open_ &&
           std::ranges::all_of(parts_, [](auto& part) { return part.watchdog->Poll(*part.job); });
  }

  bool isSuccess() const override { return exception() == nullptr; }

  std::exception_ptr exception() const override {
    for (const auto& [watchdog, job] : parts_) {
      if (job->state == Job::State::kFailed) return watchdog->failure();
    }
    return nullptr;
  }

  // Where the host can address device memory, its next operator would wait anyway. Waiting here
  // raises a failure at the line that the user expects.
  bool wait(Milliseconds timeout) override {
    CheckStarted();
    for (const auto& [watchdog, job] : parts_) {
      if (timeout > kNoTimeout) {
        watchdog->Wait(*job, timeout);
      } else if (job->is_barrier || UseDriver().host_addressable) {
        watchdog->Wait(*job);
      } else {
        watchdog->BlockStream(*job);
      }
    }
    return true;
  }

  void synchronize() override { wait(kNoTimeout); }

  void blockCurrentStream() override {
    CheckStarted();
    for (const auto& [watchdog, job] : parts_) watchdog->BlockStream(*job);
  }

  int sourceRank() const override {
    TORCH_CHECK(opType_ == c10d::OpType::RECV && parts_.size() == 1,
                "Only the work of a single receive has a source rank.");
    parts_[0].watchdog->Wait(*parts_[0].job);
    return parts_[0].job->source;
  }

  std::vector<at::Tensor> result() override { return results_; }

  uint64_t getSequencenumber() const override {
    return parts_.empty() ? 0 : parts_.back().job->call.sequence;
  }

  // As NCCL's, it completes once the work is on a stream, and orders its users after that work.
  // Callbacks run on the caller's thread if it is there already, and else in the background.
  c10::intrusive_ptr<Future> getFuture() override {
    CheckStarted();
    std::unique_lock lock(mutex_);
    if (future_) return future_;
    std::vector<c10::Device> devices;
    for (const at::Tensor& result : results_) {
      if (!result.is_cpu()) devices.push_back(result.device());
    }
    future_ = c10::make_intrusive<Future>(c10::ListType::ofTensors(), devices);
    lock.unlock();
    const auto unlaunched = [](auto& part) { return part.job->state == Job::State::kStarted; };
    auto later = [self = c10::intrusive_ptr<TenonWork>::reclaim_copy(this)] {
      self->Complete(Once::kEnded);
    };
    if (std::ranges::none_of(parts_, unlaunched)) {
      Complete(Once::kLaunched);
    } else if (const auto collectives = collectives_.lock(); collectives && parts_.size() == 1) {
      collectives->CallBack(*parts_[0].job, std::move(later));
    } else {
      parts_[0].watchdog->Spawn(std::move(later));
    }
    return future_;
  }

 private:
  struct Part {
    std::shared_ptr<Watchdog> watchdog;
    std::shared_ptr<Job> job;
  };

  enum class Once { kLaunched, kEnded };

  void CheckStarted() const {
    TORCH_CHECK(!open_,
                "This work is part of a batch that has not been started. Wait for it after ",
                "the end of the coalescing block.");
  }

  // Nobody need look at the future, so a failure that it gets does not count as raised.
  void Complete(Once once) {
    std::exception_ptr failure;
    std::shared_ptr<StreamLease> lease;
    c10::OptionalStreamGuard guard;
    try {
      // The future marks the end of the current stream, which must wait for this work alone.
      if (!future_->devices().empty()) {
        lease = std::make_shared<StreamLease>(future_->devices()[0].index());
        guard.reset_stream(lease->stream());
      }
      for (const auto& [watchdog, job] : parts_) {
        if (once == Once::kEnded) watchdog->WaitNoThrow(*job);
        if (!watchdog->TryBlockStream(*job, lease)) failure = watchdog->failure();
      }
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    if (failure) return future_->setError(failure);
    future_->markCompleted(results_);
  }

  std::weak_ptr<Collectives> collectives_;  // Of the last part.
  std::vector<Part> parts_;
  std::vector<at::Tensor> results_;
  bool open_ = false;
  c10::intrusive_ptr<Future> future_;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_WORK_H_
