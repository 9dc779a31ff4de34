// The order of collectives among streams, groups and exchanges.
#include "sdk/conformance/collectives/peer.h"
#include "sdk/conformance/suites.h"

namespace tenon::conformance {
namespace {

void QueuesWithoutWaiting(Peer& peer) {
  Driver& driver = peer.driver;
  const Request sum = peer.Sum(peer.rank + 1);
  const TenonLaunch other = peer.NewLaunch(), idle = peer.NewLaunch();
  TenonEvent* event = driver.NewEvent(false, other.device);
  peer.may_block = false;
  if (peer.rank == 1) peer.Share();
  for (int round = 0; round < 10; ++round) Require(peer.Start(sum), "all_reduce");
  driver.Record(event, peer.launch);
  driver.QueueWait(other, event);
  if (peer.rank == 0) {
    Expect(driver.runtime->event_wait(driver.context, event, 0) == TENON_PENDING &&
               driver.Wait(other, peer.session.strict ? 1'000'000 : 0) == TENON_PENDING,
           "work behind a collective was done before the peer had called it");
    Require(driver.Wait(idle, 0), "stream_wait on an idle stream");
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

}  // namespace

Checks OrderingChecks() {
  Checks checks;
  AddGroupChecks(checks, "collective.queues_without_waiting", QueuesWithoutWaiting, {2});
  AddGroupChecks(checks, "collective.ordered_across_streams", KeepsOrderAcrossStreams, {2});
  AddGroupChecks(checks, "collective.groups_progress_alone", GroupsProgressAlone, {2});
  AddGroupChecks(checks, "collective.passes_an_exchange", CollectivesPassAnExchange, {2});
  return checks;
}

}  // namespace tenon::conformance
