// A group's keys in the job's c10d store.
//
// Ranks rendezvous through it. They also record there which call they are in when a collective is
// slow, and the first failure. That is how a rank can name a missing peer on any transport.
//
// No rank asks about every other: one surveys the records for all who want to know at the time. So
// the traffic is linear in the ranks. TidyStore, underneath, deletes the keys.
#ifndef TENON_DISTRIBUTED_HEALTH_GROUP_STORE_H_
#define TENON_DISTRIBUTED_HEALTH_GROUP_STORE_H_

#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "device/core_services.h"
#include "distributed/health/call.h"

namespace c10d {
class Store;
}

namespace tenon {

// For one answer of the store.
inline constexpr Milliseconds kStoreTimeout{500};

// "rank 1, rank 3"
std::string NameRanks(const std::vector<int>& ranks);

class GroupStore final : public TenonStore {
 public:
  GroupStore(std::shared_ptr<c10d::Store> store, Membership group)
      : shared_(std::move(store)), group_(std::move(group)) {}

  const Membership& group() const { return group_; }
  GroupStore WithPrefix(const std::string& prefix) const;

  void Set(const std::string& key, const std::string& value) override;
  // Waits for the key, at most for the group's timeout.
  std::string Get(const std::string& key) override;
  std::optional<std::string> Find(const std::string& key);
  // Called once by every rank. Gives all of them the same one of their objections, if any has one.
  std::optional<std::string> Vote(const std::optional<std::string>& objection);

  // The rest never throw: the store may have gone with a dead rank.
  void TrySet(const std::string& key, const std::string& value);
  void ReportProgress(const Call& call);
  // The first failure that any rank has announced.
  std::optional<std::string> FirstFailure();

  // These give up on a store that has stalled along with its rank.
  void AnnounceFailure(const std::string& failure) const;
  std::optional<std::string> FirstFailureWithTimeout() const;
  // Says which ranks have not reported `call` within `timeout`, and which reported another.
  std::string FindMissingRanks(const Call& call, Milliseconds timeout) const;

 private:
  struct Survey;

  // As PollUntil, but the larger the group, the less often.
  void Poll(c10::function_ref<bool()> ready) const;
  std::vector<int> Peers() const;
  std::string ReadReports(const Call& call, Milliseconds timeout);
  // One that was begun after this call, and that can tell who has reached `sequence`.
  Survey FreshSurvey(uint64_t sequence);
  Survey TakeSurvey(const Survey& previous, uint64_t sequence);

  std::shared_ptr<c10d::Store> shared_;
  Membership group_;
  std::string prefix_;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_HEALTH_GROUP_STORE_H_
