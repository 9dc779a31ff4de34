// The order of collectives among streams, groups and exchanges, and the split extension.
#include "sdk/conformance/collectives/peer.h"
#include "sdk/conformance/suites.h"
#include "sdk/extensions.h"
#include "tenon/ext/split.h"

namespace tenon::conformance {
namespace {

void QueuesWithoutWaiting(Peer& peer) {
  Driver& driver = peer.driver;
  const Request sum = peer.Sum(peer.rank + 1);
  const TenonLaunch other = peer.NewLaunch(), idle = peer.NewLaunch();
  TenonEvent* event = driver.NewEvent(false, other.device);
  peer.may_block = false;
  if (peer.rank == 1) peer.Share();
  for (int round = 0; round < 10; ++round) {
    const Under queueing("collective.never_waits");
    Require(peer.Start(sum), "all_reduce");
  }
  driver.Record(event, peer.launch);
  driver.QueueWait(other, event);
  if (peer.rank == 0) {
    Expect(driver.runtime->event_wait(driver.context, event, 0) == TENON_PENDING &&
               driver.Wait(other, peer.session.strict ? 1'000'000 : 0) == TENON_PENDING,
           "work behind a collective was done before the peer had called it");
    Require(driver.Wait(idle, 0), "stream_wait on an idle stream");
    const Under asking("collective.query");
    Require(driver.collectives->query(driver.context, peer.comm), "query with work pending");
    peer.Share();
  }
  Expect(driver.Download<int32_t>(other, sum.out, 1)[0] == 3 << 9,
         "a stream that waited for ten sums did not see their result");
}

void KeepsOrderAcrossStreams(Peer& peer) {
  const Request sum = peer.Sum(1, 200'000);
  const TenonLaunch other = peer.NewLaunch();
  peer.may_block = false;
  for (int i = 0; i < 3; ++i) Require(peer.Start(sum, i == 1 ? &other : nullptr), "all_reduce");
  peer.ExpectFirst(sum.out, 8);
  Require(peer.driver.Wait(other), "stream_wait");
}

void GroupsProgressAlone(Peer& peer) {
  Peer twin(peer.session, 1);
  peer.may_block = twin.may_block = false;
  const Request ones = peer.Sum(1), tens = twin.Sum(10);
  for (const int turn : {0, 1}) {
    Require(turn == peer.rank ? peer.Start(ones) : twin.Start(tens), "all_reduce");
  }
  peer.ExpectFirst(ones.out, 2);
  twin.ExpectFirst(tens.out, 20);
}

void CollectivesPassAnExchange(Peer& peer) {
  peer.OpenRoutes();
  peer.may_block = false;
  const TenonLaunch side = peer.NewLaunch();
  const TenonBuffer data = peer.Upload(RandomBytes(peer.rank, kLarge));
  const std::vector<Transfer> transfer = {{peer.rank == 0, 1 - peer.rank, 0, data, kLarge}};
  const Request sum = peer.Sum(1);
  for (const int turn : {0, 1}) {
    Require(turn == peer.rank ? peer.Start(transfer, &side) : peer.Run(sum), "a call");
  }
  ExpectBytes(peer.driver.Download<char>(side, data, kLarge), RandomBytes(0, kLarge),
              "the message");
  peer.ExpectFirst(sum.out, 2);
}

void DestroysAlone(Peer& peer) {
  Require(peer.Run(peer.Sum(1)), "all_reduce");
  peer.Share();
  if (peer.rank == 0) peer.Leave();
}

// Set once create has returned.
std::atomic<bool> store_is_gone = false;

void WatchTheStore(const TenonDriver&, TenonCore& core) {
  core.store_set = [](TenonStore* store, const char* key, const void* value, size_t length) {
    Expect(!store_is_gone, "store_set was called after create had returned, for the key ", key);
    return FakeCore()->store_set(store, key, value, length);
  };
  core.store_get = [](TenonStore* store, const char* key, void* value, size_t capacity,
                      size_t* length) {
    Expect(!store_is_gone, "store_get was called after create had returned, for the key ", key);
    return FakeCore()->store_get(store, key, value, capacity, length);
  };
}

// A driver that connects its ranks at first need is tempted to keep the store.
void LeavesTheStore(Peer& peer) {
  store_is_gone = true;
  const Request sum = peer.Sum(1);
  Require(peer.Run(sum), "all_reduce");
  peer.OpenRoutes();
  Require(peer.Run({{peer.rank == 0, 1 - peer.rank, 0, sum.out, 4}}), "exchange");
}

// Ranks 2 and 0 form one group, in that order. Rank 1 is alone in another, and rank 3 is in none.
void Splits(Peer& peer) {
  const auto table = FindExtension<TenonSplits>(ExtensionsOf(peer.session.tables), TENON_EXT_SPLIT);
  Need(table.has_value());
  const int32_t color = peer.rank % 2;
  std::optional<Rank> child;
  if (peer.rank == 3) {
    Require(table.value_or(TenonSplits{})
                .split(peer.driver.context, peer.comm, 0, nullptr, nullptr, nullptr),
            "split on a rank that joins no group");
  } else {
    child.emplace(peer, color, peer.session.stores[1 + color], peer.rank == 0, 2 - color);
    Need(child->joined != TENON_DECLINED, "declined: " + LastError());
    Require(child->joined, "split");
  }
  const auto expect_first_rank = [&] {
    Request first = child->Sum(peer.rank);
    first.function = &TenonCollectives::broadcast;
    first.count *= sizeof(int32_t);
    first.dtype = TENON_UINT8;
    Require(child->Run(first), "broadcast on the new group");
    peer.ExpectFirst(first.out, 2 - color);
  };
  if (child) expect_first_rank();
  const Under parting("split.independent");
  if (peer.rank == 1)
    Require(peer.driver.collectives->abort(peer.driver.context, child->comm, "enough"), "abort");
  const Request sum = peer.Sum(1);
  Require(peer.Run(sum), "all_reduce on the parent of an aborted group");
  peer.ExpectFirst(sum.out, peer.world);
  peer.Share();
  Require(peer.driver.collectives->abort(peer.driver.context, peer.comm, "enough"), "abort");
  peer.Leave();
  if (color == 0) expect_first_rank();
  peer.Share();
}

}  // namespace

Checks OrderingChecks() {
  Checks checks;
  AddGroupChecks(checks, "collective.queues_without_waiting", QueuesWithoutWaiting, {2});
  AddGroupChecks(checks, "collective.ordered_across_streams", KeepsOrderAcrossStreams, {2});
  AddGroupChecks(checks, "collective.groups_progress_alone", GroupsProgressAlone, {2});
  AddGroupChecks(checks, "collective.passes_an_exchange", CollectivesPassAnExchange, {2});
  AddGroupChecks(checks, "collective.destroys_alone", DestroysAlone, {2});
  AddGroupChecks(checks, "collective.leaves_the_store", LeavesTheStore, {2});
  checks.back().before_start = WatchTheStore;
  AddGroupChecks(checks, "collective.splits", Splits, {3, 4});
  return checks;
}

}  // namespace tenon::conformance
