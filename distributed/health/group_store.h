// A group's corner of the job's key-value store. Ranks meet there, and leave word of where they are
// when a collective drags on, which is how a rank learns who is missing on any transport.
#ifndef TENON_DISTRIBUTED_HEALTH_GROUP_STORE_H_
#define TENON_DISTRIBUTED_HEALTH_GROUP_STORE_H_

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

// "rank 1, rank 3"
std::string NameRanks(const std::vector<int>& ranks);

class Board final : public TenonStore {
 public:
  Board(std::shared_ptr<c10d::Store> store, Membership group)
      : store_(std::move(store)), group_(std::move(group)) {}

  const Membership& group() const { return group_; }
  Board Within(const std::string& folder) const;

  void Set(const std::string& key, const std::string& value) override;
  // Waits for the key, at most for the group's timeout.
  std::string Get(const std::string& key) override;
  std::optional<std::string> Find(const std::string& key);
  // Called once by every rank. Gives all of them the same one of their objections, if any has one.
  std::optional<std::string> Vote(const std::optional<std::string>& objection);

  // The rest never throw: the store may have gone with a dead rank.
  void Post(const std::string& key, const std::string& value);
  void Report(const Call& call);
  // The first failure that any rank has announced.
  std::optional<std::string> News();

  // These give up on a store that has stalled along with its rank.
  void Announce(const std::string& failure) const;
  std::optional<std::string> PromptNews() const;
  // Says which ranks have not reported `call` within `patience`, and which reported another.
  std::string RollCall(const Call& call, Milliseconds patience) const;

 private:
  std::vector<int> Peers() const;
  std::string ReadReports(const Call& call, Milliseconds patience);

  std::shared_ptr<c10d::Store> store_;
  Membership group_;
  std::string prefix_;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_HEALTH_GROUP_STORE_H_
