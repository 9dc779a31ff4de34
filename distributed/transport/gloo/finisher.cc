#include "distributed/transport/gloo/finisher.h"

#include <utility>

#include "device/driver/errors.h"

namespace tenon {

void Finisher::Add(Transfer transfer, Then then) {
  Entry entry{std::move(then), std::move(transfer)};
  const std::scoped_lock lock(mutex_);
  if (!running_) wire_->StartThread([self = shared_from_this()] { self->Run(); });
  running_ = true;
  fresh_.push_back(std::move(entry));
  if (!has_fresh_) wire_->Raise(has_fresh_);
}

void Finisher::Run() {
  try {
    const Wire::Ticks ticks(*wire_);
    while (FinishOne()) wire_->ThrowIfFailed();
  } catch (const std::exception& error) {
    wire_->Fail(MessageOf(error));
    std::deque<Entry> fresh, slow;
    const std::scoped_lock lock(mutex_);
    fresh.swap(fresh_);
    slow.swap(slow_);
    running_ = false;
  }
}

bool Finisher::FinishOne() {
  std::unique_lock lock(mutex_);
  const bool fresh = has_fresh_ = !fresh_.empty();
  std::deque<Entry>& line = fresh ? fresh_ : slow_;
  if (line.empty()) return running_ = false;
  Entry entry = std::move(line.front());
  line.pop_front();
  lock.unlock();
  std::optional<PeerLost> lost;
  try {
    if (!wire_->Await(entry.transfer, fresh ? nullptr : &has_fresh_)) {
      const std::scoped_lock again(mutex_);
      slow_.push_back(std::move(entry));
      return true;
    }
  } catch (const PeerLost& error) {
    lost = error;
    entry.transfer = {};
  }
  entry.then(lost ? &*lost : nullptr);
  return true;
}

}  // namespace tenon
