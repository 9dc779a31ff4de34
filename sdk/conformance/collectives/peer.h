// A rank of a collective check. Each has a process of its own.
#ifndef TENON_SDK_CONFORMANCE_COLLECTIVES_PEER_H_
#define TENON_SDK_CONFORMANCE_COLLECTIVES_PEER_H_

#include <unistd.h>

#include <functional>
#include <initializer_list>
#include <vector>

#include "sdk/conformance/check.h"
#include "sdk/conformance/rank.h"

namespace tenon::conformance {

// Bytes in a message that is larger than a driver is likely to buffer.
inline constexpr uint64_t kLarge = 700'001;

class Peer : public Rank {
 public:
  explicit Peer(Session& session, int store = 0, int64_t timeout_ns = kPatienceNs)
      : Rank(session, session.stores[store], session.rank, session.world, timeout_ns,
             session.rank % session.device_count),
        session(session),
        store_(store) {
    const Under creation("collective.create");
    if (joined != TENON_DECLINED) Require(joined, "create");
    const std::string why = LastError();
    ExpectRule("errors.message", joined == TENON_OK || !why.empty(),
               "create declined with no message");
    // A rank that declines ends the check, but not before all have left create.
    const std::vector<Bytes> outcomes = Share({static_cast<char>(joined)});
    Need(joined != TENON_DECLINED, "declined: " + why);
    while (std::ranges::count(outcomes, Bytes{TENON_DECLINED}) > 0) pause();
  }

  TenonBuffer Upload(const Bytes& bytes) { return driver.Upload(launch, bytes); }
  Bytes Read(const TenonBuffer& buffer, size_t bytes) {
    return driver.Download<char>(launch, buffer, bytes);
  }
  TenonLaunch NewLaunch() { return driver.NewLaunch(launch.device); }
  void ExpectFirst(const TenonBuffer& buffer, int32_t expected) {
    const int32_t found = FirstOf(buffer);
    Expect(found == expected, "the result is ", found, ", and should be ", expected);
  }

  // Gives every rank's bytes, without the driver. It is also a barrier.
  std::vector<Bytes> Share(const Bytes& mine = {}) {
    TenonStore* store = &session.stores[kStores - 1];
    const auto key = [this, round = shares_++](int of) {
      return Join(store_, ".", round, ".", of);
    };
    Require(FakeCore()->store_set(store, key(rank).c_str(), mine.data(), mine.size()), "the store");
    std::vector<Bytes> all(world, mine);
    for (size_t of = 0, length = 0; of < all.size(); ++of) {
      Require(FakeCore()->store_get(store, key(of).c_str(), all[of].data(), mine.size(), &length),
              "waiting for the other ranks");
    }
    return all;
  }

  Session& session;

 private:
  const int store_;
  int shares_ = 0;
};

// Adds the check "NAME.world_N" for each size N of the group.
inline void AddGroupChecks(Checks& checks, const char* name, void (*body)(Peer&),
                           std::initializer_list<int> worlds) {
  const auto run = [body](Session& session) {
    Need(session.collectives->create != nullptr);
    Peer peer(session);
    body(peer);
    peer.Share();
  };
  for (const int world : worlds) checks.push_back({Join(name, ".world_", world), run, world});
}

// The ABI leaves open which status such a call fails with.
inline void ExpectAnyFailure(const std::function<TenonStatus()>& call, const char* what) {
  LastError().clear();
  const TenonStatus status = call();
  ExpectFailure(status, status > TENON_DECLINED ? status : TENON_FAILED, what);
}

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_COLLECTIVES_PEER_H_
