// The ABI's rule for work that fails after its call has returned: the next wait that covers the
// work reports the failure, and no other wait does.
//
// Several waits may cover one piece of work: on its stream, on an event, and on any stream that
// waited for that event. So they share one LateFailure, which the first of them claims. A wait that
// covers several failures in one log throws the earliest and claims the others too, since those
// usually follow from it. Failures in the other logs that it covers are left for a later wait.
//
// A stream numbers its work and keeps the failures in a FailureLog. If the hardware orders the
// streams, each stream and event also keeps a Coverage, which says how far it reaches in each log:
//
//   queue work       ticket = stream.coverage.Extend(stream.log)
//   the work fails   stream.log->Post(ticket, error)
//   record an event  event.coverage = stream.coverage
//   wait for it      other_stream.coverage.Merge(event.coverage)
//   a wait ends      coverage.Report()
#ifndef TENON_DRIVERS_COMMON_LATE_FAILURES_H_
#define TENON_DRIVERS_COMMON_LATE_FAILURES_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "drivers/common/error.h"

namespace tenon::drivers {

class LateFailure {
 public:
  explicit LateFailure(Error error) : error_(std::move(error)) {}

  const Error& error() const { return error_; }
  bool reported() const { return reported_; }
  // True for the one caller that is to report it.
  bool Claim() { return !reported_.exchange(true); }

 private:
  const Error error_;
  std::atomic<bool> reported_ = false;
};

// From the earliest.
using LateFailures = std::vector<std::shared_ptr<LateFailure>>;

// Claims them all, and throws the first that nobody had claimed. Call it only when all that the
// wait covers has ended, because the core takes a report to mean that.
void ReportFirst(const LateFailures& failures);

// One stream's unreported failures, by the ticket (the number) of the work. It is thread-safe.
class FailureLog {
 public:
  void Post(uint64_t ticket, const Error& error);
  // The work of `ticket` has waited for `other` to reach `other_ticket`. So a wait that covers it
  // now covers the failures that `other` had by then.
  void Inherit(uint64_t ticket, FailureLog& other, uint64_t other_ticket);
  // ReportFirst, for the failures up to `ticket`.
  void Report(uint64_t ticket);

 private:
  // These need the mutex.
  void Add(uint64_t ticket, std::shared_ptr<LateFailure> failure);
  LateFailures UnreportedUpTo(uint64_t ticket);

  std::mutex mutex_;
  std::multimap<uint64_t, std::shared_ptr<LateFailure>> failures_;
};

// The last ticket that a stream or an event covers in each stream's log. Its owner locks it. A
// driver that must fetch failures from its device first has a Log with a Report of its own.
template <typename Log = FailureLog>
class Coverage {
 public:
  // The ticket of the next work on the stream that owns both this and `log`. The first is 1.
  uint64_t Extend(const std::shared_ptr<Log>& log) { return ++tickets_[log]; }
  void Merge(const Coverage& other) {
    for (const auto& [log, ticket] : other.tickets_) {
      tickets_[log] = std::max(tickets_[log], ticket);
    }
  }
  // Throws from the first log that has a failure. The other logs keep theirs for a later wait.
  void Report() const {
    for (const auto& [log, ticket] : tickets_) log->Report(ticket);
  }

 private:
  std::map<std::shared_ptr<Log>, uint64_t> tickets_;
};

}  // namespace tenon::drivers

#endif  // TENON_DRIVERS_COMMON_LATE_FAILURES_H_
