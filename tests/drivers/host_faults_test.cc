// What the host driver's communicator says when peers differ, stall, leave or die.
#include <sched.h>
#include <sys/fsuid.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <iterator>
#include <latch>
#include <thread>

#include "tests/drivers/ranks.h"

// The OpenMP runtime abandons its own state in a forked child, which LeakSanitizer sees at exit.
extern "C" [[gnu::visibility("default")]] const char* __lsan_default_suppressions() {
  return "leak:__kmp_";
}

namespace tenon::testing {
namespace {

constexpr uint64_t kLarge = 1 << 19;

class Faults : public ::testing::TestWithParam<bool> {
 protected:
  void OnRanks(int32_t world, const std::function<void(Rank&)>& body,
               int64_t timeout_ns = kPatienceNs) {
    const auto configured = [&](Rank& rank) {
      rank.may_block = GetParam();
      body(rank);
    };
    testing::OnRanks(driver_, world, configured, timeout_ns);
  }

  // Runs `here` as rank 0 and `there` as rank 1, in a child process that then exits without a word.
  // `here` is given the child's id. Returns the child's wait status.
  int WithChild(
      const std::function<void(Rank&, pid_t)>& here, const std::function<void(Rank&)>& there,
      const std::function<void()>& before_joining = [] {}) {
    TenonStore store;
    const pid_t child = fork();
    if (child == 0) before_joining();
    Rank rank(driver_, store, child == 0, 2);
    rank.may_block = GetParam();
    if (child == 0) {
      there(rank);
      _exit(HasFailure());
    }
    here(rank, child);
    int status = -1;
    waitpid(child, &status, 0);
    return status;
  }

  TenonStatus Query(const Rank& rank) {
    return driver_.collectives->query(driver_.context, rank.comm);
  }

  Driver driver_;
};

INSTANTIATE_TEST_SUITE_P(, Faults, ::testing::Bool(),
                         [](const auto& info) { return info.param ? "Blocking" : "Queued"; });

void AwaitExit(pid_t child) {
  siginfo_t info;
  waitid(P_PID, child, &info, WEXITED | WNOWAIT);
}

TEST_P(Faults, DifferentCallsFailOnEveryRankShowingBoth) {
  OnRanks(3, [&](Rank& rank) {
    Request sum = rank.Sum(1, rank.rank == 2 ? kLarge : 512);
    sum.detail = rank.rank == 2 ? "of many values" : "of 512 values";
    const std::vector<std::string> parts = {"all_reduce #1 on group g",
                                            "rank 0 called all_reduce #1 of 512 values",
                                            "rank 2 called all_reduce #1 of many values"};
    EXPECT_TRUE(Fails(rank.Run(sum), TENON_INVALID, parts));
    EXPECT_TRUE(Ok(driver_.Wait(rank.launch))) << "a failure is reported once";
    EXPECT_EQ(rank.FirstOf(sum.out), 1);
    EXPECT_TRUE(Fails(Query(rank), TENON_INVALID, parts));
    EXPECT_TRUE(Fails(rank.Run(sum), TENON_INVALID, parts));
  });
  OnRanks(2, [](Rank& rank) {
    Request request = rank.Sum(1, 0);
    if (rank.rank == 1)
      request = {.function = &TenonCollectives::broadcast, .root = 1, .name = "broadcast"};
    EXPECT_TRUE(Fails(rank.Run(request), TENON_INVALID, {"called all_reduce", "called broadcast"}));
  });
  OnRanks(2, [](Rank& rank) {
    EXPECT_TRUE(Fails(rank.Run(rank.Sum(1, 5 + rank.rank)), TENON_INVALID, {"count 5", "count 6"}));
  });
}

TEST_P(Faults, AReceiveOfAnotherLengthFails) {
  OnRanks(2, [&](Rank& rank) {
    const TenonBuffer data = driver_.Allocate(4 * kLarge);
    const uint64_t bytes = rank.rank == 0 ? 4 * kLarge : 8;
    EXPECT_TRUE(Fails(rank.Run({{rank.rank == 0, 1 - rank.rank, 0, data, bytes}}),
                      rank.rank == 0 ? TENON_FAILED : TENON_INVALID,
                      {"rank 0 sent 2097152 bytes, but rank 1 expected 8"}));
  });
}

TEST_P(Faults, BadArgumentsLeaveTheGroupUsable) {
  OnRanks(2, [](Rank& rank) {
    Request sum = rank.Sum(1), bad = sum;
    bad.reduction = TENON_AVG;
    EXPECT_TRUE(Fails(rank.Run(bad), TENON_INVALID, {"cannot take dtype"}));
    bad = {.function = &TenonCollectives::broadcast, .root = 2};
    EXPECT_TRUE(Fails(rank.Run(bad), TENON_INVALID, {"root 2"}));
    EXPECT_TRUE(Fails(rank.Run({{true, 5, 0, sum.out, 4}}), TENON_INVALID, {"rank 5"}));
    EXPECT_TRUE(Ok(rank.Run(sum)));
  });
}

TEST_P(Faults, AStallNamesTheMissingRanksToAllEvenTheLate) {
  for (const bool exchanges : {false, true}) {
    std::latch timed_out(1), told(2);
    const auto body = [&](Rank& rank) {
      const Request sum = rank.Sum(1);
      rank.sequence = 40;
      if (rank.rank != 0) timed_out.wait();
      const std::vector<Transfer> receive = {
          {false, rank.rank == 0 ? TENON_ANY_SOURCE : 0, 0, sum.out, 4}};
      EXPECT_TRUE(Fails(
          exchanges ? rank.Run(receive) : rank.Run(sum), TENON_TIMED_OUT,
          {exchanges ? "exchange #40" : "all_reduce #41", "after 1 s waiting for rank 1, rank 2"}));
      rank.rank == 0 ? timed_out.count_down() : told.arrive_and_wait();
    };
    OnRanks(3, body, 1'000'000'000);
  }
}

TEST_P(Faults, AbortEndsAStuckCallAndTellsThePeers) {
  for (const bool exchanges : {false, true}) {
    std::latch ended(1);
    OnRanks(2, [&](Rank& rank) {
      const Request sum = rank.Sum(1);
      std::jthread aborter;
      if (rank.rank == 0) {
        aborter = std::jthread([&] {
          std::this_thread::sleep_for(std::chrono::milliseconds(20));
          EXPECT_TRUE(Ok(driver_.collectives->abort(driver_.context, rank.comm, "enough")));
        });
      } else {
        ended.wait();
      }
      EXPECT_TRUE(
          Fails(exchanges ? rank.Run({{false, 1 - rank.rank, 0, sum.out, 4}}) : rank.Run(sum),
                TENON_FAILED, {"aborted: enough", rank.rank == 1 ? "rank 0 has left" : ""}));
      if (rank.rank == 0) ended.count_down();
    });
  }
}

TEST_P(Faults, AnInterruptEndsAnyWait) {
  for (const bool exchanges : {false, true}) {
    std::latch ended(2);
    OnRanks(2, [&](Rank& rank) {
      if (rank.rank == 0) {
        const Request sum = rank.Sum(1);
        interrupt_requested = true;
        EXPECT_EQ(exchanges ? rank.Run({{false, 1, 0, sum.out, 4}}) : rank.Run(sum),
                  TENON_INTERRUPTED);
        interrupt_requested = false;
        driver_.collectives->abort(driver_.context, rank.comm, "interrupted");
      }
      ended.arrive_and_wait();
    });
  }
}

TEST_P(Faults, WorkBehindAFailureDoesNotPassOnGarbage) {
  TenonStore store;
  std::latch queued(2);
  OnRanks(2, [&](Rank& rank) {
    Rank twin(driver_, store, rank.rank, 2);
    rank.may_block = twin.may_block = false;
    const Request sum = rank.Sum(1);
    if (rank.rank == 0) {
      EXPECT_TRUE(Ok(rank.Start(sum)));
      EXPECT_TRUE(Ok(twin.Start(sum, &rank.launch)));
    }
    queued.arrive_and_wait();
    if (rank.rank == 0) {
      EXPECT_TRUE(Fails(driver_.Wait(rank.launch), TENON_FAILED, {"rank 1 has left"}));
      EXPECT_EQ(rank.FirstOf(sum.out), 1);
    } else {
      rank.Leave();
      twin.may_block = GetParam();
      EXPECT_TRUE(Fails(twin.Run(sum), TENON_FAILED, {"rank 0", "earlier work on its stream"}));
    }
  });
}

TEST_P(Faults, AKilledPeerIsNamedEvenIfItsChildLivesOn) {
  for (const bool exchanges : {false, true}) {
    int lifeline[2];
    ASSERT_EQ(pipe(lifeline), 0);
    const auto here = [&](Rank& rank, pid_t) {
      const Request sum = rank.Sum(1, kLarge);
      EXPECT_TRUE(Ok(rank.Run(sum)));
      EXPECT_EQ(rank.FirstOf(Offset(sum.out, 4 * (kLarge - 1))), 3);
      // The group's timeout would give another status.
      EXPECT_TRUE(Fails(exchanges ? rank.Run({{false, 1, 0, sum.out, 4}}) : rank.Run(sum),
                        TENON_FAILED, {"rank 1 has exited or was killed"}));
      close(lifeline[1]);
    };
    const auto there = [&](Rank& rank) {
      rank.may_block = true;
      rank.Run(rank.Sum(2, kLarge));
      if (fork() == 0) {
        close(lifeline[1]);
        char byte = 0;
        _exit(read(lifeline[0], &byte, 1));
      }
      raise(SIGKILL);
    };
    EXPECT_EQ(WithChild(here, there), SIGKILL);
    close(lifeline[0]);
  }
}

TEST_P(Faults, APeerMayExitOnceItHasDoneItsPart) {
  const auto here = [&](Rank& rank, pid_t child) {
    const Request sum = rank.Sum(1);
    EXPECT_TRUE(Ok(rank.Run(sum)));
    AwaitExit(child);
    EXPECT_TRUE(Ok(Query(rank)));
    EXPECT_TRUE(Ok(rank.Run({{false, 1, 0, sum.out, 4}})));
    EXPECT_EQ(rank.FirstOf(sum.out), 9);
    EXPECT_TRUE(Fails(rank.Run({{true, 1, 0, sum.out, 4}}), TENON_FAILED, {"rank 1 has exited"}));
  };
  const auto there = [](Rank& rank) {
    rank.may_block = true;
    EXPECT_TRUE(Ok(rank.Run(rank.Sum(1))));
    EXPECT_TRUE(Ok(rank.Run({{true, 0, 0, rank.Sum(9).out, 4}})));
  };
  EXPECT_EQ(WithChild(here, there), 0);
}

TEST_P(Faults, AForkedChildCannotUseOrEndItsParentsGroup) {
  OnRanks(1, [&](Rank& rank) {
    const Request sum = rank.Sum(1);
    EXPECT_TRUE(Ok(rank.Run(sum)));
    const pid_t child = fork();
    if (child == 0) {
      const bool refused = Fails(rank.Start(sum), TENON_INVALID, {"forked"});
      driver_.collectives->abort(driver_.context, rank.comm, "exiting");
      rank.Leave();
      _exit(!refused);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    EXPECT_TRUE(Ok(rank.Run(sum)));
  });
}

TEST_P(Faults, RanksInDifferentNetworkNamespacesAllDecline) {
  const auto isolate = [] { return unshare(CLONE_NEWNET) == 0; };
  const pid_t probe = fork();
  if (probe == 0) _exit(!isolate());
  int status = -1;
  waitpid(probe, &status, 0);
  if (status != 0) GTEST_SKIP() << "making a network namespace needs CAP_SYS_ADMIN";
  const auto declined = [](const Rank& rank, pid_t = 0) {
    EXPECT_TRUE(Fails(rank.joined, TENON_DECLINED, {"rank 1 cannot share memory with rank 0"}));
  };
  EXPECT_EQ(WithChild(declined, declined, isolate), 0);
}

TEST_P(Faults, RanksOfDifferentUsersAllDecline) {
  if (geteuid() != 0) GTEST_SKIP() << "running a rank as another user needs root";
  const auto become_nobody = [] {
    EXPECT_EQ(seteuid(65534), 0);
    setfsuid(0);  // The store is a folder of root's.
  };
  const auto declined = [](const Rank& rank, pid_t = 0) {
    EXPECT_TRUE(Fails(rank.joined, TENON_DECLINED, {"rank 1 runs as another user"}));
  };
  EXPECT_EQ(WithChild(declined, declined, become_nobody), 0);
}

TEST_P(Faults, AProcessMayExitWithWorkQueued) {
  const auto here = [](Rank& rank, pid_t child) {
    AwaitExit(child);
    EXPECT_TRUE(Fails(rank.Run({{false, 1, 0, rank.Sum(1).out, 4}}), TENON_FAILED, {"rank 1"}));
  };
  const auto there = [](Rank& rank) {
    rank.may_block = false;
    const Request sum = rank.Sum(1);
    const TenonLaunch side = rank.driver.NewLaunch();
    const bool queued = Ok(rank.Start(sum)) && Ok(rank.Start({{false, 0, 0, sum.out, 4}}, &side));
    std::exit(!queued);
  };
  std::fflush(nullptr);
  EXPECT_EQ(WithChild(here, there), 0);
}

TEST_P(Faults, GroupsLeaveNoDescriptorsOrThreadsBehind) {
  const auto count = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  const auto use_a_group = [&] {
    OnRanks(2, [](Rank& rank) {
      const Request sum = rank.Sum(1);
      EXPECT_TRUE(Ok(rank.Run(sum)));
      EXPECT_TRUE(Ok(rank.Run({{rank.rank == 0, 1 - rank.rank, 0, sum.out, 4}})));
    });
  };
  use_a_group();
  const auto descriptors = count("/proc/self/fd"), threads = count("/proc/self/task");
  for (int round = 0; round < 10; ++round) use_a_group();
  EXPECT_EQ(count("/proc/self/fd"), descriptors);
  // A joined thread may linger there for a moment; a leak would leave twenty.
  EXPECT_LT(count("/proc/self/task"), threads + 10);
}

}  // namespace
}  // namespace tenon::testing
