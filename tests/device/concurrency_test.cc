// The allocator, streams and copies on the sim driver, where the sanitizers can see them.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "device/core_services.h"
#include "device/memory/allocator.h"
#include "device/memory/block_cache.h"
#include "device/memory/pinned_memory.h"
#include "device/memory/segments.h"
#include "device/memory/shared_bytes.h"
#include "device/memory/transfer.h"

namespace tenon {
namespace {

using Bytes = std::vector<uint8_t>;

class Device : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    setenv("TENON_SIM_MEMORY_MB", "256", 1);
    LoadDriver("drivers/sim/libtenon_sim.so", CoreServices());
    ASSERT_NE(FindDriver(), nullptr) << WhyNoDriver();
  }
};

Place Host(void* address) { return {c10::kCPU, address}; }
Place At(const c10::DataPtr& data) { return {data.device(), data.get()}; }

Bytes Read(const c10::DataPtr& data, size_t count, Stream stream) {
  Bytes bytes(count);
  CopyAndWait(stream, [&] { CopyBytes(Host(bytes.data()), At(data), count, stream); });
  return bytes;
}

// Each round hands a block to another stream and frees it while that stream may still be reading.
void PassBlocksBetweenStreams(unsigned seed) {
  std::mt19937 random(seed);
  const Stream own = Stream::FromPool(0, 0), other = Stream::FromPool(0, -1);
  std::vector<std::pair<c10::DataPtr, Bytes>> copies;
  for (int round = 0; round < 150; ++round) {
    const Bytes want(1 + random() % (size_t{1} << random() % 21), uint8_t(random()));
    const c10::DataPtr pinned = PinnedAllocator()->allocate(want.size());
    std::ranges::copy(want, static_cast<uint8_t*>(pinned.get()));
    const c10::DataPtr block = Allocate(want.size(), own);
    CopyBytes(At(block), Host(pinned.get()), want.size(), own);
    ASSERT_TRUE(RecordPinnedUse(pinned.get(), own));
    c10::DataPtr copy = Allocate(want.size(), other);
    other.WaitFor(own);
    CopyBytes(At(copy), At(block), want.size(), other);
    RecordStream(block, other);
    copies.emplace_back(std::move(copy), want);
    if (random() % 40 == 0) EmptyCache();
  }
  for (const auto& [copy, want] : copies) EXPECT_EQ(Read(copy, want.size(), other), want);
}

TEST_F(Device, ThreadsShareTheAllocatorWithoutSharingBytes) {
  {
    std::vector<std::jthread> threads(4);
    for (unsigned seed = 0; seed < threads.size(); ++seed) {
      threads[seed] = std::jthread(PassBlocksBetweenStreams, seed);
    }
  }
  EmptyCache();
  WithCache(0,
            [](const BlockCache& cache) { EXPECT_EQ(cache.stats.reserved_bytes[0].current, 0); });
}

TEST_F(Device, CopyElementsWritesAViewAndNoGap) {
  constexpr size_t kBytes = 4096, kItem = 2;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a test must repeat.
  const Stream stream = Stream::Default(0);
  const c10::DataPtr block = Allocate(kBytes, stream);
  Bytes source(kBytes);
  std::iota(source.begin(), source.end(), 1);
  const auto upto = [&](unsigned limit) { return int64_t(random() % limit); };
  for (int round = 0; round < 200; ++round) {
    const std::vector<int64_t> sizes{upto(5), 1 + upto(4), 1 + upto(4)};
    const std::vector<int64_t> strides{upto(20), upto(6), upto(3)};
    Bytes want(kBytes, 0);
    CopyAndWait(stream, [&] {
      CopyBytes(At(block), Host(want.data()), kBytes, stream);
      CopyElements(At(block), Host(source.data()), sizes, strides, kItem, stream);
    });
    for (int64_t i = 0; i < sizes[0] * sizes[1] * sizes[2]; ++i) {
      const int64_t element = i / sizes[2] / sizes[1] * strides[0] +
                              i / sizes[2] % sizes[1] * strides[1] + i % sizes[2] * strides[2];
      std::copy_n(&source[element * kItem], kItem, &want[element * kItem]);
    }
    ASSERT_EQ(Read(block, kBytes, stream), want) << "round " << round;
  }
}

TEST_F(Device, OpaquePointersBecomeAHandleAndAnOffset) {
  const c10::DataPtr block = Allocate(1000, Stream::Default(1));
  const TenonBuffer start = Locate(block.device(), block.get(), 1000);
  const TenonBuffer inside = Locate(block.device(), (At(block) + 40).address, 8);
  EXPECT_EQ(inside.memory, start.memory);
  EXPECT_EQ(inside.offset, start.offset + 40);
  EXPECT_EQ(inside.device, 1);
  EXPECT_EQ(inside.address, nullptr);
  EXPECT_THROW(Locate(block.device(), &start, 8), c10::Error);
}

TEST_F(Device, TheDriversLimitIsAnOutOfMemoryError) {
  const c10::DataPtr held = Allocate(size_t{200} << 20, Stream::Default(0));
  EXPECT_THROW(Allocate(size_t{100} << 20, Stream::Default(0)), c10::OutOfMemoryError);
  EXPECT_NE(Allocate(size_t{50} << 20, Stream::Default(0)).get(), nullptr);
}

TEST(SharedBytes, AreFreedOnceWhenTwoThreadsDropThemTogether) {
  constexpr int kRounds = 100'000;
  std::vector<std::atomic<int>> frees(kRounds);
  std::vector<c10::Storage> firsts, seconds;
  for (std::atomic<int>& count : frees) {
    const auto note = [](void* counter) { ++*static_cast<std::atomic<int>*>(counter); };
    firsts.emplace_back(c10::Storage::use_byte_size_t(), sizeof(count),
                        c10::DataPtr(&count, &count, note, c10::kCPU));
    seconds.push_back(ShareBytes(firsts.back()));
    ShareBytes(firsts.back());
    ASSERT_EQ(seconds.back().data(), &count);
    ASSERT_EQ(count, 0);
  }
  std::atomic<int> arrivals = 0;
  const auto drop = [&](std::vector<c10::Storage>& storages) {
    for (int round = 0; round < kRounds; ++round) {
      // A bounded spin lines the threads up, and still ends on a busy machine.
      ++arrivals;
      for (int spins = 0; arrivals < 2 * (round + 1) && spins < 2000;) ++spins;
      storages[round] = {};
    }
  };
  std::thread other([&] { drop(seconds); });
  drop(firsts);
  other.join();
  EXPECT_EQ(std::count(frees.begin(), frees.end(), 1), kRounds);
}

}  // namespace
}  // namespace tenon
