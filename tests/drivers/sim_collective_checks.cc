// The sim driver's level 3. No call waits for a peer, so one thread can play every rank.
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <thread>

#include "drivers/common/dtypes.h"
#include "tests/drivers/fake_core.h"

namespace tenon::testing {
namespace {

using Values = std::vector<double>;
constexpr int64_t kMinute = 60'000'000'000;
constexpr TenonCall kCall = {sizeof(TenonCall), "test", 1, ""};

struct Rank {
  TenonStatus Join(TenonStore& store, int rank, int world, int64_t timeout_ns = kMinute) {
    const TenonGroup group = {sizeof(group), 0, rank, world, "g", timeout_ns, &store};
    return driver->collectives->create(driver->context, &group, &comm, &features);
  }
  TenonBuffer Upload(const Values& values, TenonDtype dtype = TENON_UINT8) const {
    return driver->Upload(launch, Encode(values, dtype));
  }
  Values Download(const TenonBuffer& from, size_t count, TenonDtype dtype = TENON_UINT8) const {
    return Decode(driver->Download<char>(launch, from, count * drivers::ElementSize(dtype)), dtype);
  }
  TenonStatus Call(TenonCollectiveFunction function, const TenonBuffer& out, const TenonBuffer& in,
                   uint64_t count, TenonDtype dtype = TENON_UINT8,
                   int reduction = TENON_SUM) const {
    const TenonCollective args = {sizeof(args), &kCall, &out,      &in,
                                  count,        dtype,  reduction, /*root=*/1};
    return function(driver->context, comm, &launch, &args);
  }
  TenonStatus Barrier() const { return Call(driver->collectives->all_reduce, {}, {}, 0); }
  TenonStatus Exchange(const std::vector<TenonTransfer>& transfers) const {
    std::vector<const TenonTransfer*> list;
    list.reserve(transfers.size());
    for (const TenonTransfer& transfer : transfers) list.push_back(&transfer);
    const TenonExchange args = {sizeof(args), &kCall, list.data(), static_cast<int>(list.size())};
    return driver->collectives->exchange(driver->context, comm, &launch, &args);
  }
  TenonStatus Wait() const { return driver->Wait(launch); }
  Rank OnNewStream() const { return {driver, driver->NewLaunch(), comm}; }

  Driver* driver;
  TenonLaunch launch = driver->NewLaunch();
  TenonCommunicator* comm = nullptr;
  uint64_t features = ~0ULL;
};

std::vector<Rank> Group(Driver& driver, int world, int64_t timeout_ns = kMinute) {
  TenonStore store;
  std::vector<Rank> ranks;
  ranks.reserve(world);
  std::vector<std::thread> joiners;
  for (int rank = 0; rank < world; ++rank) {
    joiners.emplace_back([&, rank, self = &ranks.emplace_back(&driver)] {
      EXPECT_TRUE(Ok(self->Join(store, rank, world, timeout_ns)));
    });
  }
  for (std::thread& joiner : joiners) joiner.join();
  return ranks;
}

TenonTransfer Send(int peer, const TenonBuffer& data, uint64_t bytes) {
  return {sizeof(TenonTransfer), 1, peer, 0, &data, bytes};
}
TenonTransfer Receive(int peer, const TenonBuffer& data, uint64_t bytes) {
  return {sizeof(TenonTransfer), 0, peer, 0, &data, bytes};
}

TEST(SimCollectives, ReduceInPlaceInEveryOfferedDtype) {
  Driver driver;
  const std::vector<Rank> ranks = Group(driver, 3);
  const std::pair<int, Values> cases[] = {{TENON_SUM, {6, 12, 3}},
                                          {TENON_PRODUCT, {6, 60, 1}},
                                          {TENON_MIN, {1, 3, 1}},
                                          {TENON_MAX, {3, 5, 1}}};
  for (const TenonDtype dtype : {TENON_UINT8, TENON_INT8, TENON_INT32, TENON_INT64, TENON_FLOAT16,
                                 TENON_BFLOAT16, TENON_FLOAT32, TENON_FLOAT64}) {
    for (const auto& [reduction, expected] : cases) {
      std::vector<TenonBuffer> whole, part;
      for (int r = 0; r < 3; ++r) {
        whole.push_back(ranks[r].Upload({1.0 + r, 5.0 - r, 1}, dtype));
        const TenonBuffer in = ranks[r].Upload({1.0 + r, 5.0 - r, 1}, dtype);
        part.push_back(Offset(in, r * drivers::ElementSize(dtype)));
        ASSERT_TRUE(Ok(ranks[r].Call(driver.collectives->all_reduce, whole[r], whole[r], 3, dtype,
                                     reduction)));
        ASSERT_TRUE(Ok(
            ranks[r].Call(driver.collectives->reduce_scatter, part[r], in, 1, dtype, reduction)));
      }
      for (int r = 0; r < 3; ++r) {
        EXPECT_EQ(ranks[r].Download(whole[r], 3, dtype), expected);
        EXPECT_EQ(ranks[r].Download(part[r], 1, dtype)[0], expected[r]);
      }
    }
  }
}

TEST(SimCollectives, SumHalvesInFloat32AndInRankOrder) {
  Driver driver;
  const std::vector<Rank> ranks = Group(driver, 3);
  // Rounding each step to bfloat16 would give 256 for the first, and another order 0 for the
  // second.
  const Values inputs[] = {{256, 0x1p30}, {1, -0x1p30}, {1, 1}};
  std::vector<TenonBuffer> data;
  for (int r = 0; r < 3; ++r) {
    data.push_back(ranks[r].Upload(inputs[r], TENON_BFLOAT16));
    ASSERT_TRUE(
        Ok(ranks[r].Call(driver.collectives->all_reduce, data[r], data[r], 2, TENON_BFLOAT16)));
  }
  for (int r = 0; r < 3; ++r)
    EXPECT_EQ(ranks[r].Download(data[r], 2, TENON_BFLOAT16), (Values{258, 1}));
}

TEST(SimCollectives, RunInTheOrderOfTheirCallsWhateverTheStream) {
  constexpr int kBytes = 600'000;  // More than a socket holds.
  Driver driver;
  const std::vector<Rank> ranks = Group(driver, 2);
  std::vector<Rank> others;
  std::vector<TenonBuffer> gathered;
  for (int r = 0; r < 2; ++r) {
    const TenonBuffer data = ranks[r].Upload(Values(kBytes, 7 + r));
    gathered.push_back(driver.Allocate(2 * kBytes));
    others.push_back(ranks[r].OnNewStream());
    ASSERT_TRUE(Ok(ranks[r].Call(driver.collectives->broadcast, data, {}, kBytes)));
    ASSERT_TRUE(Ok(others[r].Call(driver.collectives->all_gather, gathered[r], data, kBytes)));
  }
  for (int r = 0; r < 2; ++r)
    EXPECT_TRUE(others[r].Download(gathered[r], 2 * kBytes) == Values(2 * kBytes, 8));
}

TEST(SimCollectives, ExchangesProgressTogetherAndPassAStuckCollective) {
  constexpr int kBytes = 600'000;
  Driver driver;
  const std::vector<Rank> ranks = Group(driver, 2);
  const Rank stuck = ranks[0].OnNewStream();
  ASSERT_TRUE(Ok(stuck.Barrier()));
  const TenonBuffer in[] = {driver.Allocate(kBytes), driver.Allocate(kBytes)};
  for (int r = 0; r < 2; ++r) {
    const TenonBuffer out = ranks[r].Upload(Values(kBytes, r));
    ASSERT_TRUE(Ok(ranks[r].Exchange({Send(1 - r, out, kBytes), Receive(1 - r, in[r], kBytes)})));
  }
  for (int r = 0; r < 2; ++r)
    EXPECT_TRUE(ranks[r].Download(in[r], kBytes) == Values(kBytes, 1 - r));
  ASSERT_TRUE(Ok(ranks[1].Barrier()));
  EXPECT_TRUE(Ok(stuck.Wait()));
}

TEST(SimCollectives, ReceivesOnSeveralStreamsKeepTheirOrder) {
  Driver driver;
  const std::vector<Rank> ranks = Group(driver, 2);
  const TenonBuffer out = ranks[0].Upload({0, 1, 2, 3}), in = driver.Allocate(4);
  std::vector<Rank> receivers;
  for (int i = 0; i < 4; ++i) {
    ASSERT_TRUE(Ok(
        receivers.emplace_back(ranks[1].OnNewStream()).Exchange({Receive(0, Offset(in, i), 1)})));
  }
  for (int i = 0; i < 4; ++i) ASSERT_TRUE(Ok(ranks[0].Exchange({Send(1, Offset(out, i), 1)})));
  for (int i = 0; i < 4; ++i) EXPECT_EQ(receivers[i].Download(Offset(in, i), 1)[0], i);
}

TEST(SimCollectives, RejectWhatTheyDidNotOffer) {
  Driver driver;
  const Rank rank = Group(driver, 2)[0];
  const TenonBuffer data = driver.Allocate(8);
  const auto refused = [](TenonStatus status) {
    return Fails(status, TENON_INVALID, {"not offered"});
  };
  EXPECT_EQ(rank.features, 0);
  EXPECT_EQ(driver.collectives->all_to_all, nullptr);
  for (const int reduction : {TENON_AVG, TENON_PREMUL_SUM, TENON_BAND}) {
    EXPECT_TRUE(refused(
        rank.Call(driver.collectives->all_reduce, data, data, 1, TENON_FLOAT32, reduction)));
  }
  EXPECT_TRUE(refused(rank.Call(driver.collectives->all_reduce, data, data, 1, TENON_INT16)));
  EXPECT_TRUE(refused(rank.Exchange({Receive(TENON_ANY_SOURCE, data, 1)})));
  EXPECT_TRUE(refused(rank.Exchange({{sizeof(TenonTransfer), 1, 1, /*tag=*/3, &data, 1}})));
}

TEST(SimCollectives, AReceiveOfAnotherLengthFails) {
  Driver driver;
  const std::vector<Rank> ranks = Group(driver, 2);
  ASSERT_TRUE(Ok(ranks[0].Exchange({Send(1, ranks[0].Upload({1, 2, 3}), 3)})));
  ASSERT_TRUE(Ok(ranks[1].Exchange({Receive(0, driver.Allocate(2), 2)})));
  EXPECT_TRUE(Fails(ranks[1].Wait(), TENON_FAILED, {"rank 0 sent 3 bytes where 2"}));
}

TEST(SimCollectives, AbortFailsPendingAndLaterWorkOnEveryRank) {
  Driver driver;
  const std::vector<Rank> ranks = Group(driver, 3);
  for (int r = 0; r < 2; ++r) ASSERT_TRUE(Ok(ranks[r].Barrier()));
  EXPECT_TRUE(Ok(driver.collectives->query(driver.context, ranks[0].comm)));
  ASSERT_TRUE(Ok(driver.collectives->abort(driver.context, ranks[0].comm, "enough")));
  EXPECT_TRUE(Fails(ranks[0].Wait(), TENON_FAILED, {"enough"}));
  EXPECT_TRUE(
      Fails(driver.collectives->query(driver.context, ranks[0].comm), TENON_FAILED, {"enough"}));
  for (const Rank& rank : ranks) {
    ASSERT_TRUE(Ok(rank.Barrier()));
    EXPECT_TRUE(Fails(rank.Wait(), TENON_FAILED, {"aborted"}));
    EXPECT_TRUE(Ok(driver.collectives->destroy(driver.context, rank.comm)));
  }
}

TEST(SimCollectives, TimeOutNamingTheLateRank) {
  Driver driver;
  const Rank rank = Group(driver, 2, 1'000'000)[0];
  ASSERT_TRUE(Ok(rank.Barrier()));
  EXPECT_TRUE(Fails(rank.Wait(), TENON_TIMED_OUT, {"waiting for rank 1"}));
}

TEST(SimCollectives, FailWhenAPeerProcessDies) {
  TenonStore store;
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  Driver driver;
  Rank rank{&driver};
  const TenonBuffer data = rank.Upload({child == 0 ? 2.0 : 3.0});
  EXPECT_TRUE(Ok(rank.Join(store, child == 0 ? 1 : 0, 2)));
  EXPECT_TRUE(Ok(rank.Call(driver.collectives->all_reduce, data, data, 1)));
  const TenonStatus status = rank.Wait();
  if (child == 0) raise(SIGKILL);
  EXPECT_TRUE(Ok(status));
  EXPECT_EQ(rank.Download(data, 1), Values{5});
  EXPECT_TRUE(Ok(rank.Barrier()));
  EXPECT_TRUE(Fails(rank.Wait(), TENON_FAILED, {"rank 1 has exited"}));
  waitpid(child, nullptr, 0);
}

TEST(SimCollectives, DeclineAGroupWhoseRanksCannotMeet) {
  Driver driver;
  TenonStore store;
  // Rank 0 answers through the store, but its socket is not on this machine.
  FakeCore()->store_set(&store, "address/0", store.folder.data(), store.folder.size());
  FakeCore()->store_set(&store, "problem/0", "", 0);
  EXPECT_TRUE(
      Fails(Rank{&driver}.Join(store, 1, 2), TENON_DECLINED, {"Rank 1 cannot reach rank 0"}));
}

TEST(SimFaults, FailTheChosenCollectiveAndItsPeers) {
  const ScopedSetting fault("TENON_SIM_FAULT", "collective:2");
  Driver driver;
  const std::vector<Rank> ranks = Group(driver, 2);
  for (const Rank& rank : ranks) ASSERT_TRUE(Ok(rank.Barrier()));
  EXPECT_TRUE(Fails(ranks[0].Wait(), TENON_FAILED, {"rank 1"}));
  EXPECT_TRUE(Fails(ranks[1].Wait(), TENON_FAILED, {"injected collective fault"}));
  EXPECT_EQ(ranks[1].Download(ranks[1].Upload({4}), 1), Values{4});
}

}  // namespace
}  // namespace tenon::testing
