#include "distributed/health/group_store.h"

#include <algorithm>
#include <sstream>
#include <string_view>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "device/driver/interrupt.h"
#include "distributed/health/threads.h"

namespace tenon {
namespace {

using namespace std::chrono_literals;
using std::chrono::steady_clock;

// A rank's record is the sequence number of its call, and then the call's description.
constexpr const char* kNoReport = "0 ";

}  // namespace

// Every rank's record, as one of them last read it.
struct GroupStore::Survey {
  // Neighbours mostly agree, so equal records are kept as one.
  struct Run {
    int ranks;
    std::string report;
  };

  std::string Encode() const {
    std::string text = c10::str(questions, " ", sequence, "\n");
    for (const Run& run : runs) text += c10::str(run.ranks, " ", run.report, "\n");
    return text;
  }

  static Survey Decode(const std::string& encoded) {
    Survey survey;
    std::istringstream text(encoded);
    text >> survey.questions >> survey.sequence;
    for (Run run{}; text >> run.ranks && std::getline(text.ignore(), run.report);) {
      survey.runs.push_back(run);
    }
    return survey;
  }

  std::vector<std::string_view> ByRank(int world) const {
    std::vector<std::string_view> reports;
    for (const Run& run : runs) reports.insert(reports.end(), run.ranks, run.report);
    reports.resize(world, kNoReport);
    return reports;
  }

  int64_t questions = 0;  // How many had been asked when it began.
  uint64_t sequence = 0;  // Records that had reached this were not read again.
  std::vector<Run> runs;
};

std::string NameRanks(const std::vector<int>& ranks) {
  std::string names;
  for (const int rank : ranks)
    names += (names.empty() ? "rank " : ", rank ") + std::to_string(rank);
  return names;
}

GroupStore GroupStore::WithPrefix(const std::string& prefix) const {
  GroupStore inner = *this;
  inner.prefix_ += prefix + "/";
  return inner;
}

void GroupStore::Set(const std::string& key, const std::string& value) {
  shared_->set(prefix_ + key, value);
}

std::optional<std::string> GroupStore::Find(const std::string& key) {
  if (!shared_->check({prefix_ + key})) return std::nullopt;
  return shared_->get_to_str(prefix_ + key);
}

// The store's own wait would ignore Ctrl-C, and keep other threads from the store meanwhile.
std::string GroupStore::Get(const std::string& key) {
  const auto deadline = steady_clock::now() + group_.timeout;
  std::optional<std::string> value;
  Poll([&] { return (value = Find(key)) || steady_clock::now() > deadline; });
  TORCH_CHECK_WITH(DistBackendError, value, "timed out waiting for the other ranks to set ", key);
  return *value;
}

std::optional<std::string> GroupStore::Vote(const std::optional<std::string>& objection) {
  if (objection) Set("objection", *objection);
  if (shared_->add(prefix_ + "votes", 1) == group_.world) {
    Set("outcome", "=" + Find("objection").value_or(""));
  }
  const std::string outcome = Get("outcome").substr(1);
  return outcome.empty() ? std::nullopt : std::optional(outcome);
}

void GroupStore::TrySet(const std::string& key, const std::string& value) {
  try {
    Set(key, value);
  } catch (const std::exception&) {
    return;  // A rank that looks for it finds the store gone, too.
  }
}

void GroupStore::ReportProgress(const Call& call) {
  TrySet(c10::str("at/", group_.rank), c10::str(call.sequence, " ", call.Describe()));
}

std::optional<std::string> GroupStore::FirstFailure() {
  try {
    return Find("failure");
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

void GroupStore::AnnounceFailure(const std::string& failure) const {
  const std::string report = c10::str("rank ", group_.rank, " has left: ", failure);
  RunWithTimeout(kStoreTimeout, [store = *this, report]() mutable {
    try {
      store.shared_->compareSet(store.prefix_ + "failure", std::string(), report);
    } catch (const std::exception&) {
      // A user's store need not have compareSet.
      if (!store.Find("failure")) store.Set("failure", report);
    }
    return std::nullopt;
  });
}

std::optional<std::string> GroupStore::FirstFailureWithTimeout() const {
  return RunWithTimeout(kStoreTimeout, [store = *this]() mutable { return store.FirstFailure(); });
}

void GroupStore::Poll(c10::function_ref<bool()> ready) const {
  using Pause = std::chrono::nanoseconds;
  const Pause longest = std::clamp<Pause>(250us * group_.world, kWaitSlice, 500ms);
  PollUntil(ready, {std::min<Pause>(50us * group_.world, longest), longest});
}

std::vector<int> GroupStore::Peers() const {
  std::vector<int> peers;
  for (int rank = 0; rank < group_.world; ++rank) {
    if (rank != group_.rank) peers.push_back(rank);
  }
  return peers;
}

std::string GroupStore::FindMissingRanks(const Call& call, Milliseconds timeout) const {
  // A survey reads every rank's record, and this rank may have to wait for another's first.
  const Milliseconds limit = timeout + 3 * kStoreTimeout + Milliseconds(20) * group_.world;
  const auto ask = [store = *this, call, timeout]() mutable {
    return store.ReadReports(call, timeout);
  };
  return RunWithTimeout(limit, ask)
      .value_or("no word from " + NameRanks(Peers()) +
                ", nor from the store, which lives in the job's rank 0 or in its launcher");
}

std::string GroupStore::ReadReports(const Call& call, Milliseconds timeout) {
  ReportProgress(call);
  const auto deadline = steady_clock::now() + timeout;
  std::vector<int> missing = Peers();
  std::string differing;
  for (;;) {
    const bool last = steady_clock::now() >= deadline;
    const Survey survey = FreshSurvey(call.sequence);
    const std::vector<std::string_view> reports = survey.ByRank(group_.world);
    std::erase_if(missing, [&](int rank) {
      const std::string report(reports[rank]);
      const uint64_t sequence = std::stoull(report);
      const std::string theirs = report.substr(report.find(' ') + 1);
      if (sequence == call.sequence && theirs != call.Describe()) {
        differing += c10::str(", but rank ", rank, " called ", theirs);
      }
      return sequence >= call.sequence;
    });
    if (missing.empty() || last) break;
    std::this_thread::sleep_until(std::min(deadline, steady_clock::now() + timeout / 4));
  }
  std::string found =
      missing.empty() ? "every rank has arrived" : "no word from " + NameRanks(missing);
  if (differing.empty()) return found;
  return c10::str(found, "; rank ", group_.rank, " called ", call.Describe(), differing);
}

GroupStore::Survey GroupStore::FreshSurvey(uint64_t sequence) {
  const int64_t question = shared_->add(prefix_ + "questions", 1);
  const auto start = steady_clock::now();
  const Milliseconds patience = kStoreTimeout + 5ms * group_.world;
  Survey survey;
  const auto answered = [&] {
    survey = Survey::Decode(Find("survey").value_or(""));
    return survey.questions >= question && survey.sequence >= sequence;
  };
  Poll([&] {
    if (answered()) return true;
    // A rank may die with the lock, so those who have waited too long move on to another.
    const std::string lock = c10::str("surveyor/", (steady_clock::now() - start) / patience);
    if (shared_->add(prefix_ + lock, 1) != 1) return false;
    if (!answered()) survey = TakeSurvey(survey, sequence);
    Set(lock, "0");
    return true;
  });
  return survey;
}

GroupStore::Survey GroupStore::TakeSurvey(const Survey& previous, uint64_t sequence) {
  // Ranks tend to ask at about the same time, and the pause lets one survey answer many.
  std::this_thread::sleep_for(100us * group_.world);
  Survey survey{shared_->add(prefix_ + "questions", 0), sequence};
  const std::vector<std::string_view> known = previous.ByRank(group_.world);
  for (int rank = 0; rank < group_.world; ++rank) {
    std::string report(known[rank]);
    if (std::stoull(report) < sequence) report = Find(c10::str("at/", rank)).value_or(kNoReport);
    if (rank == 0 || survey.runs.back().report != report) survey.runs.push_back({0, report});
    ++survey.runs.back().ranks;
  }
  Set("survey", survey.Encode());
  return survey;
}

}  // namespace tenon
