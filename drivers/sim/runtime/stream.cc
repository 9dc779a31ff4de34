#include "drivers/sim/runtime/stream.h"

#include <algorithm>
#include <optional>

using tenon::sim::Error;

uint64_t TenonStream::end() {
  const std::lock_guard lock(mutex_);
  return end_;
}

uint64_t TenonStream::Submit(std::string label, std::function<void()> body) {
  std::unique_lock lock(mutex_);
  // Most of a pool's streams are never used, so the thread starts with the first work.
  if (!worker_.joinable()) worker_ = std::thread(&TenonStream::Run, this);
  queue_.push_back({std::move(label), std::move(body)});
  const uint64_t position = ++end_;
  lock.unlock();
  submitted_.notify_one();
  return position;
}

void TenonStream::Follow(std::shared_ptr<TenonStream> other, uint64_t position) {
  if (other.get() == this) return;
  Submit("", [this, other = std::move(other), position] {
    std::unique_lock lock(other->mutex_);
    other->advanced_.wait(lock, [&] { return other->reached_ >= position; });
    const auto failures = other->failures_;
    lock.unlock();
    for (const auto& [at, failure] : failures) {
      if (at <= position) AddFailure(failure);
    }
  });
}

bool TenonStream::Wait(uint64_t position, int64_t timeout_ns) {
  using std::chrono::nanoseconds;
  constexpr nanoseconds kLongest = std::chrono::years(100);  // More would overflow the clock.
  const auto timeout = timeout_ns < 0 ? kLongest : std::min(nanoseconds(timeout_ns), kLongest);
  const auto reached = [&] { return reached_ >= position; };
  std::unique_lock lock(mutex_);
  if (!reached() && (timeout_ns == 0 || !advanced_.wait_for(lock, timeout, reached))) return false;

  // Later failures usually follow from the first, so they are settled along with it.
  std::optional<Error> first;
  for (const auto& [at, failure] : failures_) {
    if (at <= position && !failure->reported.exchange(true) && !first) first = failure->error;
  }
  std::erase_if(failures_, [](const auto& entry) { return entry.second->reported.load(); });
  if (first) throw Error(*first);
  return true;
}

void TenonStream::Cancel() {
  const std::lock_guard lock(mutex_);
  cancelled_ = true;
  submitted_.notify_one();
}

void TenonStream::Join() {
  if (worker_.joinable()) worker_.join();
}

void TenonStream::Run() {
  std::unique_lock lock(mutex_);
  while (true) {
    submitted_.wait(lock, [&] { return cancelled_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Work work = std::move(queue_.front());
    queue_.pop_front();
    if (const auto delay = work.label.empty() ? std::chrono::microseconds(0) : NextDelay();
        delay.count() > 0) {
      submitted_.wait_for(lock, delay, [&] { return cancelled_; });
    }
    const bool run = !cancelled_;
    lock.unlock();
    try {
      if (run) work.body();
    } catch (...) {
      const Error error = tenon::sim::CurrentError();
      AddFailure(std::make_shared<Failure>(Error(error.status(), work.label, ": ", error.what())));
    }
    work.body = nullptr;  // Lets go of its memory before anyone learns that it is done.
    lock.lock();
    ++reached_;
    advanced_.notify_all();
  }
}

std::chrono::microseconds TenonStream::NextDelay() {
  // Rare pauses reorder streams as well as constant ones do, and keep long sweeps quick.
  constexpr int kOneIn = 16;
  if (random_() % kOneIn != 0) return pace_.fixed_delay;
  return pace_.fixed_delay +
         std::chrono::microseconds(random_() % (pace_.largest_random_delay.count() + 1));
}

void TenonStream::AddFailure(std::shared_ptr<Failure> failure) {
  const std::lock_guard lock(mutex_);
  const auto same = [&](const auto& entry) { return entry.second == failure; };
  if (std::ranges::none_of(failures_, same))
    failures_.emplace_back(reached_ + 1, std::move(failure));
}
