// What the CUDA driver promises beyond the conformance checks.
#include <dlfcn.h>
#include <nccl.h>

#include <atomic>
#include <latch>
#include <thread>

#include "sdk/extensions.h"
#include "tenon/ext/compile.h"
#include "tests/drivers/ranks.h"

namespace tenon::testing {
namespace {

TenonStatus StartWith(const char* name, const char* value) {
  const ScopedSetting setting(name, value);
  TenonContext* context = nullptr;
  int32_t count = 0;
  return LoadDriver().runtime->start(FakeCore(), &context, &count);
}

TEST(Start, SaysWhatIsMissingAndWhatToDo) {
  EXPECT_TRUE(Fails(StartWith("EMULATED_GPUS", "0"), TENON_FAILED, {"sees no GPU", "nvidia-smi"}));
  EXPECT_TRUE(Fails(StartWith("EMULATED_CUDA_VERSION", "11080"), TENON_FAILED,
                    {"supports CUDA 11.8", "Update the driver"}));
  EXPECT_TRUE(Fails(StartWith("EMULATED_CAPABILITY", "7"), TENON_FAILED,
                    {"compute capability 7.x", "8.0 or newer"}));
  EXPECT_TRUE(Fails(StartWith("TENON_DEVICE_COUNT", "0"), TENON_INVALID, {"TENON_DEVICE_COUNT"}));
}

TEST(Stream, ReportsABadIndexThroughAnotherStreamAndGoesOn) {
  Driver driver;
  TenonLaunch launch = driver.NewLaunch();
  const TenonLaunch other = driver.NewLaunch(1);
  TenonEvent *before = driver.NewEvent(), *after = driver.NewEvent();
  const TenonBuffer table = driver.Upload<int64_t>(launch, {5}),
                    index = driver.Upload<int64_t>(launch, {9});
  const TenonBuffer values = driver.Upload<int64_t>(launch, {1});
  const int64_t one = 1;
  const auto vector = [&](const TenonBuffer& data) {
    return TenonTensor{sizeof(TenonTensor), &data, TENON_INT64, 1, &one, &one};
  };
  const TenonTensor tensors[] = {vector(table), vector(index), vector(values)};
  const TenonIndex scatter{sizeof(scatter), &tensors[0], &tensors[1], &tensors[2], 0, 0,
                           /*accumulate=*/1};
  launch.label = "embedding";

  ASSERT_TRUE(Ok(driver.runtime->event_record(driver.context, before, launch.stream)));
  ASSERT_TRUE(Ok(driver.kernels->scatter(driver.context, &launch, &scatter)));
  ASSERT_TRUE(Ok(driver.runtime->event_record(driver.context, after, launch.stream)));
  ASSERT_TRUE(Ok(driver.runtime->stream_wait_event(driver.context, other.stream, after)));
  EXPECT_TRUE(Ok(driver.runtime->event_wait(driver.context, before, TENON_FOREVER)));
  EXPECT_TRUE(Fails(driver.Wait(other), TENON_BAD_INDEX, {"embedding: index 9", "size 1"}));
  EXPECT_TRUE(Ok(driver.Wait(launch)));
}

TEST(Scatter, DeclinesAnUnorderedSumIfAskedToBeDeterministic) {
  Driver driver;
  TenonLaunch launch = driver.NewLaunch();
  const TenonBuffer table = driver.Upload<float>(launch, {5}),
                    index = driver.Upload<int64_t>(launch, {0}),
                    values = driver.Upload<float>(launch, {2});
  const int64_t one = 1;
  const auto vector = [&](const TenonBuffer& data, TenonDtype dtype) {
    return TenonTensor{sizeof(TenonTensor), &data, dtype, 1, &one, &one};
  };
  const TenonTensor tensors[] = {vector(table, TENON_FLOAT32), vector(index, TENON_INT64),
                                 vector(values, TENON_FLOAT32)};
  TenonIndex scatter{sizeof(scatter), &tensors[0], &tensors[1], &tensors[2]};
  scatter.accumulate = 1;
  ASSERT_TRUE(Ok(driver.kernels->scatter(driver.context, &launch, &scatter)));
  launch.flags = TENON_LAUNCH_DETERMINISTIC;
  EXPECT_EQ(driver.kernels->scatter(driver.context, &launch, &scatter), TENON_DECLINED);
  EXPECT_EQ(driver.Download<float>(launch, table, 1)[0], 7);
}

class Group : public ::testing::Test {
 protected:
  // Rank r is on device r.
  void Play(int32_t world, const std::function<void(Rank&)>& body,
            int64_t timeout_ns = kPatienceNs) {
    TenonStore store;
    std::latch finished(world);
    std::vector<std::jthread> threads(world);
    for (int32_t index = 0; index < world; ++index) {
      threads[index] = std::jthread([&, index] {
        Rank rank(driver_, store, index, world, timeout_ns, index);
        rank.may_block = false;
        body(rank);
        finished.arrive_and_wait();
      });
    }
  }

  TenonStatus Query(const Rank& rank) {
    return driver_.collectives->query(driver_.context, rank.comm);
  }

  const ScopedSetting five_devices_on_four_gpus_{"TENON_DEVICE_COUNT", "5"};
  Driver driver_;
};

TEST_F(Group, IsDeclinedOnEveryRankIfTwoShareAGpu) {
  Play(5, [](Rank& rank) {
    EXPECT_TRUE(Fails(rank.joined, TENON_DECLINED, {"ranks 0 and 4 use the same GPU"}));
  });
}

TEST_F(Group, LetsEveryRankSendBeforeItReceives) {
  for (const int32_t world : {2, 4}) {
    Play(world, [&](Rank& rank) {
      rank.OpenRoutes();
      const int32_t next = (rank.rank + 1) % world, previous = (rank.rank + world - 1) % world;
      const TenonLaunch side = driver_.NewLaunch(rank.rank);
      const TenonBuffer own = rank.Sum(rank.rank).out, theirs = rank.Sum(-1).out;
      ASSERT_TRUE(Ok(rank.Start({{true, next, 0, own, 16}}, &side)));
      ASSERT_TRUE(Ok(rank.Run({{false, previous, 0, theirs, 16}})));
      EXPECT_EQ(rank.FirstOf(theirs), previous);
      EXPECT_TRUE(Ok(driver_.Wait(side)));
    });
  }
}

// A third in bfloat16 is 0.2% too large, which would give 67.0.
TEST_F(Group, AveragesWithoutRoundingTheFactor) {
  Play(3, [&](Rank& rank) {
    const auto values =
        driver_.Upload(rank.launch, Encode({rank.rank == 0 ? 200.0 : 0}, TENON_BFLOAT16));
    ASSERT_TRUE(Ok(rank.Run(
        Request{&TenonCollectives::all_reduce, values, values, 1, TENON_BFLOAT16, TENON_AVG})));
    EXPECT_EQ(Decode(driver_.Download<char>(rank.launch, values, 2), TENON_BFLOAT16)[0], 66.5);
  });
}

TEST_F(Group, AveragesFloat16WhoseSumWouldOverflow) {
  Play(3, [&](Rank& rank) {
    const auto values = driver_.Upload(rank.launch, Encode({60'000}, TENON_FLOAT16));
    ASSERT_TRUE(Ok(rank.Run(
        Request{&TenonCollectives::all_reduce, values, values, 1, TENON_FLOAT16, TENON_AVG})));
    EXPECT_EQ(Decode(driver_.Download<char>(rank.launch, values, 2), TENON_FLOAT16)[0], 60'000);
  });
}

TEST_F(Group, FailsForGoodAfterAReceiveOfAnotherLength) {
  for (const uint64_t sent : {0, 16}) {
    Play(2, [&](Rank& rank) {
      rank.OpenRoutes();
      const bool sends = rank.rank == 0;
      const TenonStatus status =
          rank.Run({{sends, 1 - rank.rank, 0, rank.Sum(1).out, sends ? sent : 8}});
      if (sends) return;
      const std::string text = "a receive of 8 bytes met a send of " + std::to_string(sent);
      EXPECT_TRUE(Fails(status, TENON_FAILED, {text}));
      EXPECT_TRUE(Fails(Query(rank), TENON_FAILED, {text}));
    });
  }
}

TEST_F(Group, EndsAWaitForAnAbsentPeerAtItsTimeout) {
  Play(
      2,
      [&](Rank& rank) {
        if (rank.rank != 0) return;
        EXPECT_TRUE(Fails(rank.Run(rank.Sum(1)), TENON_TIMED_OUT, {"a peer did not take part"}));
      },
      2'000'000'000);
}

// The load waits for the collective, and holds up every call of CUDA that could see its state.
TEST_F(Group, EndsACollectiveThatHoldsUpTheLoadingOfAKernel) {
  const auto compiler =
      FindExtension<TenonCompiler>(ExtensionsOf(driver_.tables), TENON_EXT_COMPILE)
          .value_or(TenonCompiler{});
  std::string binary;
  const auto keep = [](void* sink, const void* data, size_t bytes) {
    static_cast<std::string*>(sink)->append(static_cast<const char*>(data), bytes);
  };
  ASSERT_TRUE(Ok(compiler.compile(
      driver_.context, 0, R"(extern "C" __global__ void tenon_main(int) {})", keep, &binary)));
  for (const bool aborts : {false, true}) {
    Play(
        2,
        [&](Rank& rank) {
          if (rank.rank != 0) return;
          ASSERT_TRUE(Ok(rank.Start(rank.Sum(1))));
          const std::jthread aborter([&] {
            std::this_thread::sleep_for(std::chrono::milliseconds(200));
            if (aborts) driver_.collectives->abort(driver_.context, rank.comm, "enough");
          });
          TenonProgram* program = nullptr;
          ASSERT_TRUE(
              Ok(compiler.load(driver_.context, 0, binary.data(), binary.size(), &program)));
          EXPECT_TRUE(Fails(driver_.Wait(rank.launch), aborts ? TENON_FAILED : TENON_TIMED_OUT,
                            {aborts ? "enough" : "a peer did not take part"}));
          EXPECT_TRUE(Ok(compiler.unload(driver_.context, program)));
        },
        aborts ? kPatienceNs : 2'000'000'000);
  }
}

// Rank 1 joins only once rank 0's call has returned, which a load would prevent.
TEST_F(Group, QueuesAnAverageWithoutLoadingAKernel) {
  std::latch queued(1);
  Play(3, [&](Rank& rank) {
    const auto values = driver_.Upload<float>(rank.launch, {1.0F + rank.rank * 3});
    if (rank.rank != 0) queued.wait();
    const TenonStatus status = rank.Start(
        Request{&TenonCollectives::all_reduce, values, values, 1, TENON_FLOAT32, TENON_AVG});
    if (rank.rank == 0) queued.count_down();
    ASSERT_TRUE(Ok(status));
    EXPECT_EQ(driver_.Download<float>(rank.launch, values, 1)[0], 4);
  });
}

TEST_F(Group, LetsASendPassOneToAnotherRank) {
  Play(3, [&](Rank& rank) {
    rank.OpenRoutes();
    const TenonLaunch side = driver_.NewLaunch(rank.rank);
    const TenonBuffer data = rank.Sum(rank.rank + 5).out;
    if (rank.rank == 0) {
      ASSERT_TRUE(Ok(rank.Start({{true, 1, 0, data, 16}}, &side)));
    }
    if (rank.rank != 1) {
      ASSERT_TRUE(Ok(rank.Run({{rank.rank == 0, 2 - rank.rank, 0, data, 16}})));
    }
    ASSERT_TRUE(Ok(rank.Run(rank.Sum(1))));
    if (rank.rank == 1) {
      ASSERT_TRUE(Ok(rank.Run({{false, 0, 0, data, 16}})));
    }
    EXPECT_TRUE(Ok(driver_.Wait(side)));
    EXPECT_EQ(rank.FirstOf(data), 5);
  });
}

TEST_F(Group, FailsPendingWorkOnEveryLaneAtAnAsynchronousError) {
  std::latch queued(2);
  std::atomic<ncclResult_t>* error = nullptr;
  Play(2, [&](Rank& rank) {
    rank.OpenRoutes();
    queued.arrive_and_wait();
    if (rank.rank != 0) return;
    error = static_cast<std::atomic<ncclResult_t>*>(
        dlsym(dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD), "emulated_nccl_error"));
    const TenonLaunch sending = driver_.NewLaunch(), receiving = driver_.NewLaunch();
    const Request sum = rank.Sum(1);
    ASSERT_TRUE(Ok(rank.Start({{true, 1, 0, rank.Sum(2).out, 4}}, &sending)));
    ASSERT_TRUE(Ok(rank.Start({{false, 1, 0, rank.Sum(3).out, 4}}, &receiving)));
    ASSERT_TRUE(Ok(rank.Start(sum)));
    *error = ncclRemoteError;
    for (const TenonLaunch& launch : {rank.launch, sending, receiving}) {
      EXPECT_TRUE(Fails(driver_.Wait(launch), TENON_FAILED, {"a remote process exited"}));
    }
    EXPECT_TRUE(Fails(rank.Start(sum), TENON_FAILED, {"a remote process exited"}));
  });
  *error = ncclSuccess;
}

}  // namespace
}  // namespace tenon::testing
