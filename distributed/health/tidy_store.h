// The store of one connection of a group. It notes the keys that this rank writes, whether for the
// core, the driver or Gloo, so that they can be deleted.
//
// A rank cannot tell whether a slower one still needs a key. So at the end of a stage each rank
// hands in a list of its keys, and the last to do so deletes them all. There are two stages:
// connecting, after which a group has no keys, and the rest of its life, in which slow and failed
// calls write some. A rank that dies leaves the keys of its stage behind.
//
// A TCPStore often lives in rank 0, which may have exited by the time that another rank closes its
// group, and torch prints a stack trace for each call that then fails. So on a TCPStore, the second
// list is handed in when this process next connects a group through the same server.
#ifndef TENON_DISTRIBUTED_HEALTH_TIDY_STORE_H_
#define TENON_DISTRIBUTED_HEALTH_TIDY_STORE_H_

#include <atomic>
#include <mutex>
#include <set>
#include <string>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <vector>

#include "distributed/health/call.h"

namespace tenon {

class TidyStore final : public c10d::PrefixStore {
 public:
  using StorePtr = c10::intrusive_ptr<c10d::Store>;
  using Bytes = std::vector<uint8_t>;

  // Called on every rank, with a store that holds nothing yet and has just answered.
  static c10::intrusive_ptr<TidyStore> Open(const StorePtr& store, const Membership& group);
  TidyStore(const StorePtr& store, Membership group);

  // Neither throws because of the store, which may be gone or unable to delete.
  // This rank needs none of the keys that have been written so far.
  void Connected();
  // Called once. It waits for no peer, and gives up on a stalled store. Later uses throw.
  void Close();

  void set(const std::string& key, const Bytes& value) override;
  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& desired) override;
  int64_t add(const std::string& key, int64_t value) override;
  void append(const std::string& key, const Bytes& value) override;
  void multiSet(const std::vector<std::string>& keys, const std::vector<Bytes>& values) override;
  Bytes get(const std::string& key) override;

 private:
  void Note(const std::string& key);
  void CheckOpen() const;

  const Membership group_;
  std::mutex mutex_;
  std::set<std::string> written_;
  std::atomic<bool> closed_ = false;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_HEALTH_TIDY_STORE_H_
