// A channel's latest calls, for the report of a failure and for recent_collectives().
#ifndef TENON_DISTRIBUTED_HEALTH_CALL_LOG_H_
#define TENON_DISTRIBUTED_HEALTH_CALL_LOG_H_

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "distributed/health/job.h"

namespace tenon {

struct CallRecord {
  std::string collective, detail, device, state;
  uint64_t sequence;
  double started_seconds_ago, seconds;
  Job::Clock::time_point started_at;  // Unlike the age, it compares between two logs.
};

// The watchdog's lock guards it, since it reads the jobs.
class CallLog {
 public:
  void Add(std::shared_ptr<const Job> job);
  // Oldest first.
  std::vector<CallRecord> Records() const;

 private:
  std::deque<std::shared_ptr<const Job>> jobs_;
};

// A line for each call.
std::string FormatCalls(const std::vector<CallRecord>& calls);

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_HEALTH_CALL_LOG_H_
