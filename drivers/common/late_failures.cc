#include "drivers/common/late_failures.h"

namespace tenon::drivers {

void ReportFirst(const LateFailures& failures) {
  const LateFailure* first = nullptr;
  for (const auto& failure : failures) {
    if (failure->Claim() && first == nullptr) first = failure.get();
  }
  if (first != nullptr) throw Error(first->error());
}

void FailureLog::Post(uint64_t ticket, const Error& error) {
  const std::lock_guard lock(mutex_);
  Add(ticket, std::make_shared<LateFailure>(error));
}

void FailureLog::Inherit(uint64_t ticket, FailureLog& other, uint64_t other_ticket) {
  // One lock at a time, since two streams may each wait for the other.
  std::unique_lock theirs(other.mutex_);
  const LateFailures inherited = other.UnreportedUpTo(other_ticket);
  theirs.unlock();
  const std::lock_guard lock(mutex_);
  for (const auto& failure : inherited) Add(ticket, failure);
}

void FailureLog::Report(uint64_t ticket) {
  const std::lock_guard lock(mutex_);
  ReportFirst(UnreportedUpTo(ticket));
}

void FailureLog::Add(uint64_t ticket, std::shared_ptr<LateFailure> failure) {
  // Streams that keep waiting for each other would otherwise pass ever more copies back and forth.
  const auto same = [&](const auto& entry) { return entry.second == failure; };
  if (std::none_of(failures_.begin(), failures_.upper_bound(ticket), same)) {
    failures_.emplace(ticket, std::move(failure));
  }
}

LateFailures FailureLog::UnreportedUpTo(uint64_t ticket) {
  std::erase_if(failures_, [](const auto& entry) { return entry.second->reported(); });
  LateFailures found;
  for (const auto& [at, failure] : failures_) {
    if (at <= ticket) found.push_back(failure);
  }
  return found;
}

}  // namespace tenon::drivers
