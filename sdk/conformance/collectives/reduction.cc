// Level 3, with a process for each rank.
#include <algorithm>
#include <chrono>
#include <cmath>

#include "sdk/conformance/check.h"
#include "sdk/conformance/numbers.h"
#include "sdk/conformance/rank.h"

namespace tenon::conformance {
namespace {

constexpr uint64_t kLarge = 700'001;

class Peer : public Rank {
 public:
  explicit Peer(Session& session, int store = 0, int64_t timeout_ns = kPatienceNs)
      : Rank(session, session.stores[store], session.rank, session.world, timeout_ns,
             session.rank % session.device_count),
        session(session) {
    Need(joined != TENON_DECLINED, "declined: " + LastError());
    Require(joined, "create");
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
    const auto key = [round = shares_++](int of) { return Join(round, ".", of); };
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
  int shares_ = 0;
};

Bytes Part(const Bytes& whole, int32_t index, size_t size) {
  return {whole.begin() + index * size, whole.begin() + (index + 1) * size};
}

// Small integers, so that float32 holds every sum and product exactly while 16 bits do not. Where
// a driver may round at each step, float16's products must not overflow on the way.
double Value(const Peer& peer, int32_t rank, uint64_t index, TenonDtype dtype) {
  const int range = IsHalf(dtype) && !peer.session.strict ? 15 : 61;
  const int value = ((index + 1) * 2654435761U + rank * 40503 * (index + 7)) % range;
  return dtype == TENON_UINT8 ? value : value - range / 2;
}

double Reduced(const Peer& peer, uint64_t index, TenonDtype dtype, int32_t reduction) {
  double result = Value(peer, 0, index, dtype) * (reduction == TENON_PREMUL_SUM ? 0.5 : 1);
  for (int32_t rank = 1; rank < peer.world; ++rank) {
    const double value = Value(peer, rank, index, dtype);
    const int64_t a = result, b = value;
    result = reduction == TENON_PRODUCT      ? result * value
             : reduction == TENON_MIN        ? std::min(result, value)
             : reduction == TENON_MAX        ? std::max(result, value)
             : reduction == TENON_PREMUL_SUM ? result + (rank + 0.5) * value
             : reduction == TENON_BAND       ? a & b
             : reduction == TENON_BOR        ? a | b
             : reduction == TENON_BXOR       ? a ^ b
                                             : result + value;
  }
  return reduction == TENON_AVG ? result / peer.world : result;
}

bool Offers(const Rank& rank, TenonDtype dtype, int32_t reduction) {
  if (dtype == TENON_INT16 && !(rank.features & TENON_HAS_INT16)) return false;
  if (reduction == TENON_AVG) return IsFloating(dtype) && rank.features & TENON_HAS_AVG;
  if (reduction == TENON_PREMUL_SUM)
    return IsFloating(dtype) && rank.features & TENON_HAS_PREMUL_SUM;
  return reduction < TENON_BAND || (IsWhole(dtype) && rank.features & TENON_HAS_BITWISE);
}

void CheckReduction(Peer& peer, bool scatters, bool in_place, uint64_t count, TenonDtype dtype,
                    int32_t reduction) {
  constexpr const char* kNames[] = {"SUM",        "PRODUCT", "MIN", "MAX", "AVG",
                                    "PREMUL_SUM", "BAND",    "BOR", "BXOR"};
  const std::string what =
      Join(in_place ? "in-place " : "", scatters ? "reduce_scatter" : "all_reduce", " of ", count,
           " ", NameOf(dtype), " values with ", kNames[reduction - TENON_SUM]);
  const uint64_t first = scatters ? peer.rank * count : 0, size = SizeOf(dtype);
  std::vector<double> mine(scatters ? peer.world * count : count);
  for (uint64_t i = 0; i < mine.size(); ++i) mine[i] = Value(peer, peer.rank, i, dtype);
  const Bytes input = Encode(mine, dtype);
  const TenonBuffer in = peer.Upload(input);
  const TenonBuffer out =
      in_place ? Offset(in, first * size) : peer.Upload(Bytes(count * size, -1));
  Require(
      peer.Run(Request{scatters ? &TenonCollectives::reduce_scatter : &TenonCollectives::all_reduce,
                       out, in, count, dtype, reduction, 0, peer.rank + 0.5}),
      what);
  const Bytes found = peer.Read(out, count * size);
  const bool rounds = reduction == TENON_AVG || (IsHalf(dtype) && reduction == TENON_PRODUCT);
  const Slack slack = {dtype, rounds && !peer.session.strict ? 4.0L * peer.world : 0};
  for (uint64_t i = 0; i < count; ++i) {
    const Number value = Load(&found[i * size], dtype);
    const double exact = Reduced(peer, first + i, dtype, reduction);
    if (Matches(value, exact, dtype, slack)) continue;
    Expect(false, what, ": element ", i, " is ", Text(value), ", and should be ", exact);
  }
  if (!in_place) ExpectBytes(peer.Read(in, input.size()), input, what + " changed its input");
}

void ReducesEveryWay(Peer& peer) {
  for (TenonDtype dtype = TENON_UINT8; dtype <= TENON_FLOAT64; ++dtype) {
    for (int32_t reduction = TENON_SUM; reduction <= TENON_BXOR; ++reduction) {
      if (!Offers(peer, dtype, reduction)) continue;
      peer.may_block = (dtype + peer.rank) % 3 != 0;
      CheckReduction(peer, false, reduction % 2, 1091, dtype, reduction);
      CheckReduction(peer, true, dtype % 2, 67, dtype, reduction);
    }
  }
}

void ReducesAnyLength(Peer& peer) {
  for (const uint64_t count : {0, 1, 4097, 20'001, 70'001}) {
    for (const bool in_place : {false, true}) {
      const TenonDtype dtype = in_place ? TENON_FLOAT64 : TENON_BFLOAT16;
      CheckReduction(peer, false, in_place, count * peer.world - (count > 1), dtype, TENON_SUM);
      CheckReduction(peer, true, in_place, count, dtype, TENON_SUM);
    }
  }
  CheckReduction(peer, false, peer.world == 2, 140'001 * peer.world + 1, TENON_INT64, TENON_MAX);
}

void KeepsNan(Peer& peer) {
  Need(peer.session.strict, "checked with --strict");
  for (TenonDtype dtype = TENON_FLOAT16; dtype <= TENON_FLOAT64; ++dtype) {
    for (const int32_t reduction : {TENON_MIN, TENON_MAX}) {
      std::vector<double> values(39, peer.rank == 1 ? -INFINITY : INFINITY);
      for (size_t i = peer.rank; i < values.size(); i += 4) values[i] = NAN;
      const TenonBuffer buffer = peer.Upload(Encode(values, dtype));
      Require(
          peer.Run(Request{&TenonCollectives::all_reduce, buffer, buffer, 39, dtype, reduction}),
          "all_reduce");
      values = Decode(peer.Read(buffer, 39 * SizeOf(dtype)), dtype);
      const double extreme = reduction == TENON_MIN ? -INFINITY : INFINITY;
      for (size_t i = 0; i < values.size(); ++i) {
        Expect(i % 4 == 3 ? values[i] == extreme : std::isnan(values[i]), NameOf(dtype),
               " element ", i, " is ", values[i]);
      }
    }
  }
}

void GivesTheSameBits(Peer& peer) {
  for (const uint64_t count : {100, 120'000}) {
    std::vector<double> values(count);
    for (uint64_t i = 0; i < count; ++i) values[i] = std::tan(i * 3.0 + peer.rank);
    Bytes results[2];
    for (const int round : {0, 1}) {
      peer.may_block = (round + peer.rank) % 2;
      const TenonBuffer buffer = peer.Upload(Encode(values, TENON_FLOAT32));
      Require(
          peer.Run(Request{&TenonCollectives::all_reduce, buffer, buffer, count, TENON_FLOAT32}),
          "all_reduce");
      results[round] = peer.Read(buffer, count * 4);
      ExpectBytes(results[round], peer.Share(results[round])[0], "a sum, against rank 0's");
    }
    if (peer.session.strict) ExpectBytes(results[1], results[0], "a sum, against the same before");
  }
}

void MovesBytes(Peer& peer) {
  const int32_t world = peer.world;
  for (const uint64_t count : {0, 1, 1001, 300'001}) {
    peer.may_block = count % 1000 == 1;
    const Bytes all = Noise(count, world * count), mine = Part(all, peer.rank, count);
    const TenonBuffer apart = peer.Upload(mine);
    for (const bool in_place : {false, true}) {
      const TenonBuffer out = peer.Upload(Bytes(all.size()));
      const TenonBuffer in = in_place ? Offset(out, peer.rank * count) : apart;
      peer.driver.Write(peer.launch, in, mine.data(), count);
      Require(peer.Run(Request{&TenonCollectives::all_gather, out, in, count}), "all_gather");
      ExpectBytes(peer.Read(out, all.size()), all, in_place ? "in-place all_gather" : "all_gather");
    }

    Require(peer.Run(Request{.function = &TenonCollectives::broadcast,
                             .out = apart,
                             .count = count,
                             .root = world - 1}),
            "broadcast");
    ExpectBytes(peer.Read(apart, count), Part(all, world - 1, count), "broadcast");

    if (peer.driver.collectives->all_to_all == nullptr) continue;
    const TenonBuffer in = peer.Upload(Noise(peer.rank, all.size())),
                      out = peer.Upload(Bytes(all.size()));
    Require(peer.Run(Request{&TenonCollectives::all_to_all, out, in, count}), "all_to_all");
    const Bytes found = peer.Read(out, all.size());
    for (int32_t from = 0; from < world; ++from) {
      ExpectBytes(Part(found, from, count), Part(Noise(from, all.size()), peer.rank, count),
                  "all_to_all");
    }
  }
}

void QueuesWithoutWaiting(Peer& peer) {
  Driver& driver = peer.driver;
  const Request sum = peer.Sum(peer.rank + 1);
  const TenonLaunch other = peer.NewLaunch(), idle = peer.NewLaunch();
  TenonEvent* event = driver.NewEvent(false, other.device);
  peer.may_block = false;
  if (peer.rank == 1) peer.Share();
  for (int round = 0; round < 10; ++round) Require(peer.Start(sum), "all_reduce");
  Require(driver.runtime->event_record(driver.context, event, peer.launch.stream), "event_record");
  Require(driver.runtime->stream_wait_event(driver.context, other.stream, event),
          "stream_wait_event");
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
        const Bytes data = is_send ? Noise(peer.rank * 9 + other, bytes) : Bytes(bytes);
        transfers.push_back({is_send, other, 0, peer.Upload(data), bytes});
      }
    }
    Require(peer.Run(transfers), "exchange");
    for (const Transfer& each : transfers) {
      if (each.is_send) continue;
      ExpectBytes(peer.Read(each.data, bytes), Noise(each.peer * 9 + peer.rank, bytes),
                  Join("the message from rank ", each.peer));
    }
  }
}

void CollectivesPassAnExchange(Peer& peer) {
  peer.may_block = false;
  const TenonLaunch side = peer.NewLaunch();
  const TenonBuffer data = peer.Upload(Noise(peer.rank, kLarge));
  const std::vector<Transfer> transfer = {{peer.rank == 0, 1 - peer.rank, 0, data, kLarge}};
  const Request sum = peer.Sum(1);
  for (const int turn : {0, 1}) {
    Require(turn == peer.rank ? peer.Start(transfer, &side) : peer.Run(sum), "a call");
  }
  ExpectBytes(peer.driver.Download<char>(side, data, kLarge), Noise(0, kLarge), "the message");
  peer.ExpectFirst(sum.out, 2);
}

void MatchesTags(Peer& peer) {
  Need(peer.features & TENON_HAS_TAGS);
  const std::vector<int32_t> tags = {7, -2, 7, 0};
  const std::vector<uint64_t> sizes = {kLarge, 0, 5, kLarge};
  std::vector<Transfer> transfers;
  for (const int i : peer.rank == 0 ? std::vector{0, 1, 2, 3} : std::vector{3, 1, 0, 2}) {
    const Bytes data = peer.rank == 0 ? Noise(i, sizes[i]) : Bytes(sizes[i]);
    transfers.push_back({peer.rank == 0, 1 - peer.rank, tags[i], peer.Upload(data), sizes[i]});
    if (peer.rank == 0) continue;
    Require(peer.Run({transfers.back()}), "a receive");
    ExpectBytes(peer.Read(transfers.back().data, sizes[i]), Noise(i, sizes[i]),
                Join("tag ", tags[i]));
  }
  if (peer.rank == 0) Require(peer.Run(transfers), "four sends");
}

void ReceivesFromAnySource(Peer& peer) {
  Need(peer.features & TENON_HAS_ANY_SOURCE);
  const TenonBuffer data = peer.Upload(Noise(peer.rank, kLarge));
  if (peer.rank != 0) return Require(peer.Run({{true, 0, 0, data, kLarge}}), "a send");
  int32_t sources[2] = {};
  for (int32_t& source : sources) {
    Require(peer.Run({{false, TENON_ANY_SOURCE, 0, data, kLarge, &source}}), "a receive");
    ExpectBytes(peer.Read(data, kLarge), Noise(source, kLarge), Join("the message from ", source));
  }
  Expect(sources[0] * sources[1] == 2, "the sources were ", sources[0], " and ", sources[1]);
}

void ExpectAnyFailure(const std::function<TenonStatus()>& call, const char* what) {
  LastError().clear();
  const TenonStatus status = call();
  ExpectFailure(status, status > TENON_DECLINED ? status : TENON_FAILED, what);
}

void RefusesAnotherLength(Peer& peer) {
  const TenonBuffer data = peer.Upload(Bytes(8));
  if (peer.rank == 0) {
    peer.Run({{true, 1, 0, data, 8}});
  } else {
    ExpectAnyFailure([&] { return peer.Run({{false, 0, 0, data, 4}}); }, "receiving 4 bytes of 8");
  }
}

void RefusesDifferentCalls(Peer& peer) {
  Need(peer.features & TENON_CHECKS_CALLS);
  Request sum = peer.Sum(1);
  sum.detail = peer.rank == 0 ? "of one thing" : "of another";
  ExpectAnyFailure([&] { return peer.Run(sum); }, "a call that differs between the ranks");
}

void AbortEndsStuckWork(Peer& peer) {
  if (peer.rank != 0) return;
  const TenonCollectives& table = *peer.driver.collectives;
  const Request sum = peer.Sum(1);
  Require(table.query(peer.driver.context, peer.comm), "query on a healthy group");
  std::jthread watchdog([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    Require(table.abort(peer.driver.context, peer.comm, "enough"), "abort");
  });
  const auto start = std::chrono::steady_clock::now();
  ExpectAnyFailure([&] { return peer.Run(sum); }, "an aborted collective that no peer joined");
  Expect(std::chrono::steady_clock::now() - start < std::chrono::nanoseconds(kPatienceNs),
         "the group's timeout ended the call, and abort did not");
  watchdog.join();
  ExpectAnyFailure([&] { return table.query(peer.driver.context, peer.comm); },
                   "query after abort");
  ExpectAnyFailure([&] { return peer.Run(sum); }, "a collective after abort");
}

void InterruptEndsABlockingCall(Peer& peer) {
  if (peer.rank != 0) return;
  const Request sum = peer.Sum(1);
  const auto start = std::chrono::steady_clock::now();
  interrupt_requested = true;
  const TenonStatus status = peer.Start(sum);
  interrupt_requested = false;
  Expect((status == TENON_OK || status == TENON_INTERRUPTED) &&
             std::chrono::steady_clock::now() - start < std::chrono::nanoseconds(kPatienceNs),
         "a call that waited for its peers did not poll core->interrupted()");
  Require(peer.driver.collectives->abort(peer.driver.context, peer.comm, "enough"), "abort");
  peer.driver.Wait(peer.launch);
}

void TimesOut(Session& session) {
  Need(session.collectives->create != nullptr);
  // Long enough for the rendezvous, which it bounds too.
  Peer peer(session, 0, kPatienceNs / 5);
  if (peer.rank == 0) {
    ExpectAnyFailure([&] { return peer.Run(peer.Sum(1)); }, "a collective that no peer joined");
  }
  peer.Share();
}

}  // namespace

Checks CollectiveChecks() {
  Checks checks;
  const auto add = [&](const char* name, void (*body)(Peer&), std::initializer_list<int> worlds) {
    const auto play = [body](Session& session) {
      Need(session.collectives->create != nullptr);
      Peer peer(session);
      body(peer);
      peer.Share();
    };
    for (const int world : worlds) checks.push_back({Join(name, ".world_", world), play, world});
  };
  add("collective.reduces_every_way", ReducesEveryWay, {1, 2, 3, 4});
  add("collective.reduces_any_length", ReducesAnyLength, {1, 2, 3});
  add("collective.gives_the_same_bits", GivesTheSameBits, {2, 3});
  add("collective.keeps_nan", KeepsNan, {3});
  add("collective.moves_bytes", MovesBytes, {1, 2, 3});
  add("collective.queues_without_waiting", QueuesWithoutWaiting, {2});
  add("collective.ordered_across_streams", KeepsOrderAcrossStreams, {2});
  add("collective.groups_progress_alone", GroupsProgressAlone, {2});
  add("collective.passes_an_exchange", CollectivesPassAnExchange, {2});
  add("collective.refuses_different_calls", RefusesDifferentCalls, {2});
  add("collective.abort_ends_stuck_work", AbortEndsStuckWork, {2});
  add("collective.can_be_interrupted", InterruptEndsABlockingCall, {2});
  checks.push_back({"collective.times_out.world_2", TimesOut, 2});
  add("exchange.with_every_peer", ExchangesWithEveryPeer, {2, 3});
  add("exchange.in_stream_order", ExchangesInStreamOrder, {2});
  add("exchange.tags", MatchesTags, {2});
  add("exchange.any_source", ReceivesFromAnySource, {3});
  add("exchange.refuses_another_length", RefusesAnotherLength, {2});
  return checks;
}

}  // namespace tenon::conformance
