#include "distributed/health/call_log.h"

#include <c10/util/StringUtil.h>

#include <utility>

namespace tenon {
namespace {

constexpr size_t kRemembered = 64;

}  // namespace

void CallLog::Add(std::shared_ptr<const Job> job) {
  jobs_.push_back(std::move(job));
  if (jobs_.size() > kRemembered) jobs_.pop_front();
}

std::vector<CallRecord> CallLog::Records() const {
  static constexpr const char* kStates[] = {"pending", "pending", "done", "failed"};
  const Job::Clock::time_point now = Job::Clock::now();
  std::vector<CallRecord> records;
  records.reserve(jobs_.size());
  for (const auto& job : jobs_) {
    records.push_back({job->call.name, job->call.detail, job->device.str(),
                       kStates[static_cast<int>(job->state.load())], job->call.sequence,
                       Seconds(now - job->started_at),
                       Seconds((job->ended() ? job->ended_at : now) - job->started_at),
                       job->started_at});
  }
  return records;
}

std::string FormatCalls(const std::vector<CallRecord>& calls) {
  std::string text;
  for (const CallRecord& call : calls) {
    text += c10::str("[tenon]   ", call.collective, " #", call.sequence,
                     call.detail.empty() ? "" : " ", call.detail, " on ", call.device, ", ",
                     call.started_seconds_ago, " s ago: ", call.state, "\n");
  }
  return text;
}

}  // namespace tenon
