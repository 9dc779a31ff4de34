// Counts the store calls of large groups, whose ranks are threads.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdio>
#include <functional>
#include <latch>
#include <memory>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <vector>

#include "distributed/health/group_store.h"
#include "distributed/health/tidy_store.h"
#include "drivers/common/error.h"
#include "drivers/host/collectives/rendezvous.h"

namespace tenon {
namespace {

using namespace std::chrono_literals;
using Bytes = std::vector<uint8_t>;

class CountingStore final : public c10d::HashStore {
 public:
  void set(const std::string& key, const Bytes& value) override {
    ++calls;
    HashStore::set(key, value);
  }
  Bytes get(const std::string& key) override {
    ++calls;
    return HashStore::get(key);
  }
  int64_t add(const std::string& key, int64_t value) override {
    ++calls;
    return HashStore::add(key, value);
  }
  bool deleteKey(const std::string& key) override {
    ++calls;
    return HashStore::deleteKey(key);
  }
  bool check(const std::vector<std::string>& keys) override {
    ++calls;
    return HashStore::check(keys);
  }

  std::atomic<int64_t> calls = 0;
};

class LargeGroup : public testing::TestWithParam<int> {
 protected:
  LargeGroup() {
    for (int rank = 0; rank < world_; ++rank) {
      tidy_.push_back(TidyStore::Open(root_, {"0", rank, world_, 10min}));
    }
  }

  GroupStore StoreOf(int rank) const {
    const auto owner = std::make_shared<c10::intrusive_ptr<TidyStore>>(tidy_[rank]);
    return {{owner, owner->get()}, {"0", rank, world_, 10min}};
  }

  // Fails if the ranks make as many calls as it would take for each of 1,024 to ask about half of
  // the others once. Below that, the count depends on how long they poll.
  void OnEveryRank(const std::function<void(int)>& body) {
    root_->calls = 0;
    std::latch start(world_);
    std::vector<std::jthread> ranks(world_);
    for (int rank = 0; rank < world_; ++rank) {
      ranks[rank] = std::jthread([&, rank] {
        start.arrive_and_wait();
        body(rank);
      });
    }
    ranks.clear();
    std::printf("%d ranks made %ld calls\n", world_, root_->calls.load());
    EXPECT_LT(root_->calls, 512 * world_);
  }

  const int world_ = GetParam();
  const c10::intrusive_ptr<CountingStore> root_ = c10::make_intrusive<CountingStore>();
  std::vector<c10::intrusive_ptr<TidyStore>> tidy_;
  const Call call_{"all_reduce", "of 4 values", 7};
};

// A sanitizer slows a thousand threads so much that they would give up on the store.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr int kWorlds[] = {64};
#else
constexpr int kWorlds[] = {64, 1024};
#endif

INSTANTIATE_TEST_SUITE_P(Ranks, LargeGroup, testing::ValuesIn(kWorlds),
                         testing::PrintToStringParamName());

TEST_P(LargeGroup, EveryRankNamesTheMissingOnes) {
  const auto missing = [&](int rank) { return rank == 0 || rank == 41; };
  for (int rank = 0; rank < world_; ++rank) {
    StoreOf(rank).ReportProgress({"all_reduce", "of 4 values", missing(rank) ? 6U : 7U});
  }
  OnEveryRank([&](int rank) {
    if (missing(rank)) return;
    EXPECT_EQ(StoreOf(rank).FindMissingRanks(call_, 800ms), "no word from rank 0, rank 41");
  });
}

TEST_P(LargeGroup, ALaterQuestionSeesLaterReports) {
  for (int rank = 2; rank < world_; ++rank) StoreOf(rank).ReportProgress(call_);
  EXPECT_EQ(StoreOf(0).FindMissingRanks(call_, 0ms), "no word from rank 1");
  StoreOf(1).ReportProgress({"barrier", "", 7});
  EXPECT_EQ(StoreOf(0).FindMissingRanks(call_, 0ms),
            "every rank has arrived; rank 0 called all_reduce #7 of 4 values, but rank 1 called "
            "barrier #7");
  for (int rank = 0; rank < world_ - 1; ++rank) StoreOf(rank).ReportProgress({"barrier", "", 8});
  EXPECT_EQ(StoreOf(0).FindMissingRanks({"barrier", "", 8}, 0ms),
            "no word from " + NameRanks({world_ - 1}));
}

TEST_P(LargeGroup, ARankThatDiesInASurveyIsReplaced) {
  for (int rank = 2; rank < world_; ++rank) StoreOf(rank).ReportProgress(call_);
  StoreOf(1).Set("surveyor/0", "1");
  OnEveryRank([&](int rank) {
    if (rank == 1) return;
    EXPECT_EQ(StoreOf(rank).FindMissingRanks(call_, 0ms), "no word from rank 1");
  });
}

TEST_P(LargeGroup, AllLearnOfOneObjection) {
  OnEveryRank([&](int rank) {
    EXPECT_EQ(StoreOf(rank).Vote(rank == 41 ? std::optional<std::string>("no") : std::nullopt),
              "no");
  });
}

TEST_P(LargeGroup, TheHostDriverAgreesOnTheFirstFailure) {
  OnEveryRank([&](int rank) {
    GroupStore store = StoreOf(rank);
    const TenonGroup group{.rank = rank, .world = world_, .name = "0", .store = &store};
    host::Rendezvous rendezvous(CoreServices(), group);
    rendezvous.RunOnAllRanks([] {});
    try {
      rendezvous.RunOnAllRanks([&] {
        if (rank >= 41) throw drivers::Error(TENON_FAILED, "cannot");
      });
      ADD_FAILURE() << "rank " << rank << " went on";
    } catch (const drivers::Error& error) {
      EXPECT_EQ(error.status(), TENON_DECLINED);
      EXPECT_STREQ(error.what(), "rank 41 cannot");
    }
  });
}

TEST_P(LargeGroup, KeysStayUntilTheLastRankIsDoneWithThem) {
  GroupStore slow = StoreOf(41);
  const auto all_but_the_slow_one = [&](void (TidyStore::*end)(), const std::string& key) {
    for (int rank = 0; rank < world_; ++rank) {
      StoreOf(rank).Set(key + std::to_string(rank), "value");
      if (rank != 41) std::invoke(end, *tidy_[rank]);
    }
    EXPECT_EQ(slow.Find(key + "0"), "value");
    std::invoke(end, *tidy_[41]);
    EXPECT_EQ(root_->getNumKeys(), 0);
  };
  all_but_the_slow_one(&TidyStore::Connected, "address/");
  slow.AnnounceFailure("it broke");
  all_but_the_slow_one(&TidyStore::Close, "at/");
  EXPECT_LT(root_->calls, 20 * world_);
  slow.TrySet("late", "value");
  EXPECT_EQ(root_->getNumKeys(), 0);
}

TEST_P(LargeGroup, AGroupThatFailedToConnectLeavesNoKeys) {
  for (int rank = 0; rank < world_; ++rank) {
    StoreOf(rank).Set("address/" + std::to_string(rank), "value");
    if (rank != 41) tidy_[rank]->Connected();
  }
  for (const auto& tidy : tidy_) tidy->Close();
  EXPECT_EQ(root_->getNumKeys(), 0);
}

}  // namespace
}  // namespace tenon
