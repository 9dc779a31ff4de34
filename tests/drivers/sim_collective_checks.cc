// How the sim driver's level 3 orders work and fails. No call waits for a peer, so one thread can
// play every rank.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <memory>
#include <thread>

#include "tests/drivers/ranks.h"

namespace tenon::testing {
namespace {

std::vector<std::unique_ptr<Rank>> Group(Driver& driver, int world,
                                         int64_t timeout_ns = kPatienceNs) {
  TenonStore store;
  std::vector<std::unique_ptr<Rank>> ranks(world);
  std::vector<std::thread> joiners(world);
  for (int r = 0; r < world; ++r) {
    joiners[r] = std::thread(
        [&, r] { ranks[r] = std::make_unique<Rank>(driver, store, r, world, timeout_ns); });
  }
  for (std::thread& joiner : joiners) joiner.join();
  return ranks;
}

TEST(SimCollectives, SumHalvesInFloat32AndInRankOrder) {
  // Rounding each step to bfloat16 would give 256 for the first, and another order 0 for the
  // second.
  const std::vector<double> inputs[] = {{256, 0x1p30}, {1, -0x1p30}, {1, 1}};
  Driver driver;
  OnRanks(driver, 3, [&](Rank& rank) {
    const TenonBuffer data = driver.Upload(rank.launch, Encode(inputs[rank.rank], TENON_BFLOAT16));
    ASSERT_TRUE(
        Ok(rank.Run(Request{.out = data, .in = data, .count = 2, .dtype = TENON_BFLOAT16})));
    EXPECT_EQ(driver.Download<char>(rank.launch, data, 4), Encode({258, 1}, TENON_BFLOAT16));
  });
}

TEST(SimCollectives, RunInTheOrderOfTheirCallsWhateverTheStream) {
  Driver driver;
  OnRanks(driver, 2, [&](Rank& rank) {
    const Request sum = rank.Sum(1, 200'000);
    const TenonLaunch other = driver.NewLaunch();
    for (int i = 0; i < 3; ++i) ASSERT_TRUE(Ok(rank.Start(sum, i == 1 ? &other : nullptr)));
    EXPECT_EQ(rank.FirstOf(sum.out), 8);
  });
}

TEST(SimCollectives, ReceivesOnSeveralStreamsKeepTheirOrder) {
  Driver driver;
  const auto ranks = Group(driver, 2);
  const TenonBuffer out = driver.Upload<char>(ranks[0]->launch, {0, 1, 2, 3}),
                    in = driver.Allocate(4);
  std::vector<TenonLaunch> streams;
  for (int i = 0; i < 4; ++i) {
    ASSERT_TRUE(Ok(ranks[1]->Start({{false, 0, 0, Offset(in, i), 1}},
                                   &streams.emplace_back(driver.NewLaunch()))));
  }
  for (int i = 0; i < 4; ++i) ASSERT_TRUE(Ok(ranks[0]->Run({{true, 1, 0, Offset(out, i), 1}})));
  for (int i = 0; i < 4; ++i) EXPECT_EQ(driver.Download<char>(streams[i], Offset(in, i), 1)[0], i);
}

TEST(SimCollectives, RejectWhatTheyDidNotOffer) {
  Driver driver;
  const auto ranks = Group(driver, 2);
  Rank& rank = *ranks[0];
  const auto refused = [](TenonStatus status) {
    return Fails(status, TENON_INVALID, {"not offered"});
  };
  EXPECT_EQ(rank.features, 0);
  EXPECT_EQ(driver.collectives->all_to_all, nullptr);
  for (const int reduction : {TENON_AVG, TENON_PREMUL_SUM, TENON_BAND}) {
    EXPECT_TRUE(refused(rank.Run(Request{.reduction = reduction})));
  }
  EXPECT_TRUE(refused(rank.Run(Request{.dtype = TENON_INT16})));
  EXPECT_TRUE(refused(rank.Run({{.peer = TENON_ANY_SOURCE}})));
  EXPECT_TRUE(refused(rank.Run({{.peer = 1, .tag = 3}})));
}

TEST(SimCollectives, AReceiveOfAnotherLengthFails) {
  Driver driver;
  const auto ranks = Group(driver, 2);
  ASSERT_TRUE(Ok(ranks[0]->Run({{true, 1, 0, driver.Allocate(3), 3}})));
  EXPECT_TRUE(Fails(ranks[1]->Run({{false, 0, 0, driver.Allocate(2), 2}}), TENON_FAILED,
                    {"rank 0 sent 3 bytes where 2"}));
}

TEST(SimCollectives, AbortFailsPendingAndLaterWorkOnEveryRank) {
  Driver driver;
  const auto ranks = Group(driver, 3);
  TenonCommunicator* comm = ranks[0]->comm;
  for (int r = 0; r < 2; ++r) ASSERT_TRUE(Ok(ranks[r]->Start(Request{})));
  EXPECT_TRUE(Ok(driver.collectives->query(driver.context, comm)));
  ASSERT_TRUE(Ok(driver.collectives->abort(driver.context, comm, "enough")));
  EXPECT_TRUE(Fails(driver.Wait(ranks[0]->launch), TENON_FAILED, {"enough"}));
  EXPECT_TRUE(Fails(driver.collectives->query(driver.context, comm), TENON_FAILED, {"enough"}));
  // Rank 1 may have all that it needs from rank 0, and then it learns of the abort from rank 2.
  for (const int r : {0, 2, 1}) {
    EXPECT_TRUE(Fails(ranks[r]->Run(Request{}), TENON_FAILED, {"aborted"}));
  }
}

TEST(SimCollectives, TellALateRankTheFirstCause) {
  Driver driver;
  const auto ranks = Group(driver, 3);
  ASSERT_TRUE(Ok(driver.collectives->abort(driver.context, ranks[1]->comm, "enough")));
  // Rank 2 turns to rank 0 first, whose sockets are closed by then.
  for (const int r : {0, 2}) {
    EXPECT_TRUE(Fails(ranks[r]->Run(Request{}), TENON_FAILED, {"rank 1 has left", "enough"}));
  }
}

TEST(SimCollectives, TimeOutNamingTheLateRank) {
  Driver driver;
  const auto ranks = Group(driver, 2, 1'000'000);
  EXPECT_TRUE(Fails(ranks[0]->Run(Request{}), TENON_TIMED_OUT, {"waiting for rank 1"}));
}

TEST(SimCollectives, FailWhenAPeerProcessDies) {
  TenonStore store;
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  Driver driver;
  Rank rank(driver, store, child == 0 ? 1 : 0, 2);
  const Request sum = rank.Sum(2 + rank.rank);
  const TenonStatus status = rank.Run(sum);
  if (child == 0) raise(SIGKILL);
  EXPECT_TRUE(Ok(status));
  EXPECT_EQ(rank.FirstOf(sum.out), 5);
  EXPECT_TRUE(Fails(rank.Run(sum), TENON_FAILED, {"rank 1 has exited"}));
  waitpid(child, nullptr, 0);
}

TEST(SimCollectives, DeclineAGroupWhoseRanksCannotMeet) {
  Driver driver;
  TenonStore store;
  // Rank 0 answers through the store, with a fresh name that no socket here has.
  FakeCore()->store_set(&store, "address/0", store.folder.data(), store.folder.size());
  FakeCore()->store_set(&store, "problem/0", "", 0);
  EXPECT_TRUE(
      Fails(Rank(driver, store, 1, 2).joined, TENON_DECLINED, {"Rank 1 cannot reach rank 0"}));
}

TEST(SimFaults, FailTheChosenCollectiveAndItsPeers) {
  const ScopedSetting fault("TENON_SIM_FAULT", "collective:2");
  Driver driver;
  const auto ranks = Group(driver, 2);
  ASSERT_TRUE(Ok(ranks[0]->Start(Request{})));
  EXPECT_TRUE(Fails(ranks[1]->Run(Request{}), TENON_FAILED, {"injected collective fault"}));
  EXPECT_TRUE(Fails(driver.Wait(ranks[0]->launch), TENON_FAILED, {"rank 1"}));
  EXPECT_EQ(ranks[1]->FirstOf(ranks[1]->Sum(4).in), 4);
}

}  // namespace
}  // namespace tenon::testing
