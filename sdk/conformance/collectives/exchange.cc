// Grouped sends and receives, and the routes extension.
#include <unistd.h>

#include "sdk/conformance/collectives/peer.h"
#include "sdk/conformance/suites.h"
#include "sdk/extensions.h"
#include "tenon/ext/routes.h"

namespace tenon::conformance {
namespace {

void ExchangesInStreamOrder(Peer& peer) {
  peer.OpenRoutes();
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
  peer.OpenRoutes();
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
    {
      const Under progress("exchange.together");
      Require(peer.Run(transfers), "exchange");
    }
    for (const Transfer& each : transfers) {
      if (each.is_send) continue;
      ExpectBytes(peer.Read(each.data, bytes), RandomBytes(each.peer * 9 + peer.rank, bytes),
                  Join("the message from rank ", each.peer));
    }
  }
}

void MatchesTags(Peer& peer) {
  Need(peer.features & TENON_HAS_TAGS);
  peer.OpenRoutes();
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
  peer.OpenRoutes();
  const TenonBuffer data = peer.Upload(Bytes(8));
  if (peer.rank == 0) {
    peer.Run({{true, 1, 0, data, 8}});
  } else {
    ExpectAnyFailure([&] { return peer.Run({{false, 0, 0, data, 4}}); }, "receiving 4 bytes of 8");
  }
}

TenonRoutes RoutesOf(const Peer& peer) {
  const auto table =
      FindExtension<TenonRoutes>(ExtensionsOf(peer.session.tables), TENON_EXT_ROUTES);
  Need(table && (peer.features & TENON_HAS_ANY_SOURCE) == 0);
  return table.value_or(TenonRoutes{});
}

// Rank 1 opens its end only after a collective that rank 0 calls once it has opened its own.
void OpensWithoutWaiting(Peer& peer) {
  const TenonRoutes routes = RoutesOf(peer);
  TenonContext* const context = peer.driver.context;
  const int32_t sends = peer.rank == 0, other = 1 - peer.rank;
  Bytes token(TENON_ROUTE_TOKEN_BYTES);
  TenonStatus status = TENON_PENDING;
  if (sends != 0) {
    Require(routes.open(context, peer.comm, sends, other, token.data()), "opening a route");
    status = routes.query(context, peer.comm, sends, other);
  }
  const Request sum = peer.Sum(1);
  Require(peer.Run(sum), "all_reduce while a route is half open");
  token = peer.Share(token)[0];
  if (sends == 0)
    Require(routes.open(context, peer.comm, sends, other, token.data()), "opening a route");
  for (; status == TENON_PENDING; usleep(1000))
    status = routes.query(context, peer.comm, sends, other);
  Require(status, "query of a route");
  const TenonBuffer data = peer.Upload(RandomBytes(peer.rank, kLarge));
  Require(peer.Run({{sends != 0, other, 0, data, kLarge}}), "exchange");
  ExpectBytes(peer.Read(data, kLarge), RandomBytes(0, kLarge), "the message");
}

void AbortEndsAnOpening(Peer& peer) {
  const TenonRoutes routes = RoutesOf(peer);
  if (peer.rank != 0) return;
  TenonContext* const context = peer.driver.context;
  Bytes token(TENON_ROUTE_TOKEN_BYTES);
  Require(routes.open(context, peer.comm, 1, 1, token.data()), "opening a route");
  Require(peer.driver.collectives->abort(context, peer.comm, "enough"), "abort");
  ExpectAnyFailure([&] { return routes.query(context, peer.comm, 1, 1); },
                   "query of a route after abort");
}

// With a send of the user's pending, which the same two ranks must not take for one of these.
void ExchangesInOrder(Peer& peer) {
  const TenonRoutes routes = RoutesOf(peer);
  peer.OpenRoutes();
  const TenonLaunch side = peer.NewLaunch();
  const TenonBuffer own = peer.Upload(RandomBytes(100 + peer.rank, 9));
  peer.may_block = false;
  if (peer.rank == 0) Require(peer.Start({{true, 1, 0, own, 9}}, &side), "a send");
  peer.may_block = true;
  const auto message = [](int from, int to) {
    return RandomBytes(from * 9 + to, from * kLarge + to * 9 * (to != 2));
  };
  std::vector<Transfer> transfers;
  for (int32_t step = 1; step < peer.world; ++step) {
    const int32_t other = (peer.rank + step) % peer.world;
    const Bytes sent = message(peer.rank, other), blank(message(other, peer.rank).size());
    transfers.push_back({true, other, 0, peer.Upload(sent), sent.size()});
    transfers.push_back({false, other, 0, peer.Upload(blank), blank.size()});
  }
  ++peer.sequence;
  Require(peer.Start(transfers, nullptr, routes.exchange_in_order), "exchange_in_order");
  for (const Transfer& each : transfers) {
    if (each.is_send) continue;
    ExpectBytes(peer.Read(each.data, each.bytes), message(each.peer, peer.rank),
                Join("the part from rank ", each.peer));
  }
  if (peer.rank == 1) Require(peer.Run({{false, 0, 0, own, 9}}), "a receive");
  Require(peer.driver.Wait(side), "stream_wait");
  if (peer.rank == 1) ExpectBytes(peer.Read(own, 9), RandomBytes(100, 9), "the message");
}

}  // namespace

Checks ExchangeChecks() {
  Checks checks;
  AddGroupChecks(checks, "exchange.with_every_peer", ExchangesWithEveryPeer, {2, 3});
  AddGroupChecks(checks, "exchange.in_stream_order", ExchangesInStreamOrder, {2});
  AddGroupChecks(checks, "exchange.tags", MatchesTags, {2});
  AddGroupChecks(checks, "exchange.any_source", ReceivesFromAnySource, {3});
  AddGroupChecks(checks, "exchange.refuses_another_length", RefusesAnotherLength, {2});
  AddGroupChecks(checks, "exchange.route_opens_without_waiting", OpensWithoutWaiting, {2});
  AddGroupChecks(checks, "exchange.abort_ends_an_opening", AbortEndsAnOpening, {2});
  AddGroupChecks(checks, "exchange.in_order_of_collectives", ExchangesInOrder, {2, 3});
  return checks;
}

}  // namespace tenon::conformance
