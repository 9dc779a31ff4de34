#include "distributed/health/group_store.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/health/threads.h"

namespace tenon {

using std::chrono::steady_clock;

// For one answer of the store.
constexpr Milliseconds kStoreTimeout{500};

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
  PollUntil([&] { return (value = Find(key)) || steady_clock::now() > deadline; });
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
  RunWithTimeout(kStoreTimeout, [store = *this, failure] {
    return store.shared_->compareSet(store.prefix_ + "failure", std::string(),
                                     c10::str("rank ", store.group_.rank, " has left: ", failure));
  });
}

std::optional<std::string> GroupStore::FirstFailureWithTimeout() const {
  return RunWithTimeout(kStoreTimeout, [store = *this]() mutable { return store.FirstFailure(); });
}

std::vector<int> GroupStore::Peers() const {
  std::vector<int> peers;
  for (int rank = 0; rank < group_.world; ++rank) {
    if (rank != group_.rank) peers.push_back(rank);
  }
  return peers;
}

std::string GroupStore::FindMissingRanks(const Call& call, Milliseconds timeout) const {
  // Every rank may be asking about every other.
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
  const auto present = [&](int rank) {
    const std::string report = Find(c10::str("at/", rank)).value_or("0 ");
    const uint64_t sequence = std::stoull(report);
    const std::string theirs = report.substr(report.find(' ') + 1);
    if (sequence == call.sequence && theirs != call.Describe()) {
      differing += c10::str(", but rank ", rank, " called ", theirs);
    }
    return sequence >= call.sequence;
  };
  PollUntil([&] {
    std::erase_if(missing, present);
    return missing.empty() || steady_clock::now() >= deadline;
  });
  std::string found =
      missing.empty() ? "every rank has arrived" : "no word from " + NameRanks(missing);
  if (differing.empty()) return found;
  return c10::str(found, "; rank ", group_.rank, " called ", call.Describe(), differing);
}

}  // namespace tenon
