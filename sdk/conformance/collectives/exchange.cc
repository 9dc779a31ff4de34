// Grouped sends and receives.
#include "sdk/conformance/collectives/peer.h"
#include "sdk/conformance/suites.h"

namespace tenon::conformance {
namespace {

void ExchangesInStreamOrder(Peer& peer) {
  peer.may_block = false;
  const Request sum = peer.Sum(peer.rank + 1);
  const TenonBuffer copy = peer.Upload(Bytes(16));
  const int32_t other = 1 - peer.rank;
  for (int round = 0; round < 10; ++round) {
    Require(peer.Start({{true, other, 0, sum.out, 16}, {false, other, 0, copy, 16}}), "exchange");
    Require(peer.Start(Request{.out = sum.out, .in = copy, .count = 4, .dtype = TENON_INT32}),
            "all_reduce");
  }
  peer.ExpectFirst(sum.out, 3 << 9);
}

void ExchangesWithEveryPeer(Peer& peer) {
  for (const uint64_t bytes : {uint64_t{0}, uint64_t{13}, kLarge}) {
    peer.may_block = peer.rank == 1;
    std::vector<Transfer> transfers;
    for (const bool is_send : {true, false}) {
      for (int32_t step = 1; step < peer.world; ++step) {
        const int32_t other = (peer.rank + step) % peer.world;
        const Bytes data = is_send ? RandomBytes(peer.rank * 9 + other, bytes) : Bytes(bytes);
        transfers.push_back({is_send, other, 0, peer.Upload(data), bytes});
      }
    }
    Require(peer.Run(transfers), "exchange");
    for (const Transfer& each : transfers) {
      if (each.is_send) continue;
      ExpectBytes(peer.Read(each.data, bytes), RandomBytes(each.peer * 9 + peer.rank, bytes),
                  Join("the message from rank ", each.peer));
    }
  }
}

void MatchesTags(Peer& peer) {
  Need(peer.features & TENON_HAS_TAGS);
  const std::vector<int32_t> tags = {7, -2, 7, 0};
  const std::vector<uint64_t> sizes = {kLarge, 0, 5, kLarge};
  std::vector<Transfer> transfers;
  for (const int i : peer.rank == 0 ? std::vector{0, 1, 2, 3} : std::vector{3, 1, 0, 2}) {
    const Bytes data = peer.rank == 0 ? RandomBytes(i, sizes[i]) : Bytes(sizes[i]);
    transfers.push_back({peer.rank == 0, 1 - peer.rank, tags[i], peer.Upload(data), sizes[i]});
    if (peer.rank == 0) continue;
    Require(peer.Run({transfers.back()}), "a receive");
    ExpectBytes(peer.Read(transfers.back().data, sizes[i]), RandomBytes(i, sizes[i]),
                Join("tag ", tags[i]));
  }
  if (peer.rank == 0) Require(peer.Run(transfers), "four sends");
}

void ReceivesFromAnySource(Peer& peer) {
  Need(peer.features & TENON_HAS_ANY_SOURCE);
  const TenonBuffer data = peer.Upload(RandomBytes(peer.rank, kLarge));
  if (peer.rank != 0) return Require(peer.Run({{true, 0, 0, data, kLarge}}), "a send");
  int32_t sources[2] = {};
  for (int32_t& source : sources) {
    Require(peer.Run({{false, TENON_ANY_SOURCE, 0, data, kLarge, &source}}), "a receive");
    ExpectBytes(peer.Read(data, kLarge), RandomBytes(source, kLarge),
                Join("the message from ", source));
  }
  Expect(sources[0] * sources[1] == 2, "the sources were ", sources[0], " and ", sources[1]);
}

void RefusesAnotherLength(Peer& peer) {
  const TenonBuffer data = peer.Upload(Bytes(8));
  if (peer.rank == 0) {
    peer.Run({{true, 1, 0, data, 8}});
  } else {
    ExpectAnyFailure([&] { return peer.Run({{false, 0, 0, data, 4}}); }, "receiving 4 bytes of 8");
  }
}

}  // namespace

Checks ExchangeChecks() {
  Checks checks;
  AddGroupChecks(checks, "exchange.with_every_peer", ExchangesWithEveryPeer, {2, 3});
  AddGroupChecks(checks, "exchange.in_stream_order", ExchangesInStreamOrder, {2});
  AddGroupChecks(checks, "exchange.tags", MatchesTags, {2});
  AddGroupChecks(checks, "exchange.any_source", ReceivesFromAnySource, {3});
  AddGroupChecks(checks, "exchange.refuses_another_length", RefusesAnotherLength, {2});
  return checks;
}

}  // namespace tenon::conformance
