// What level 3 must compute, and in what order, with ranks as threads. Optional features are
// checked where the driver offers them.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <latch>
#include <random>

#include "drivers/common/dtypes.h"
#include "tests/drivers/ranks.h"

namespace tenon::testing {
namespace {

using drivers::ElementSize;
using Bytes = std::vector<char>;

constexpr uint64_t kLarge = 700'001;

Bytes Noise(uint64_t seed, size_t count) {
  Bytes bytes((count + 7) / 8 * 8);
  std::mt19937_64 random(seed);
  for (size_t i = 0; i < count; i += 8) {
    const uint64_t word = random();
    std::memcpy(&bytes[i], &word, 8);
  }
  bytes.resize(count);
  return bytes;
}

Bytes Part(const Bytes& whole, int32_t index, size_t size) {
  return {whole.begin() + index * size, whole.begin() + (index + 1) * size};
}

// Small integers, so that float32 holds every sum and product exactly while 16 bits do not.
double Value(int32_t rank, uint64_t index, TenonDtype dtype) {
  const int value = ((index + 1) * 2654435761U + rank * 40503 * (index + 7)) % 61;
  return dtype == TENON_UINT8 ? value : value - 30;
}

double Reduced(int32_t world, uint64_t index, TenonDtype dtype, int32_t reduction) {
  double result = Value(0, index, dtype) * (reduction == TENON_PREMUL_SUM ? 0.5 : 1);
  for (int32_t rank = 1; rank < world; ++rank) {
    const double value = Value(rank, index, dtype);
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
  return reduction == TENON_AVG ? result / world : result;
}

bool Offers(const Rank& rank, TenonDtype dtype, int32_t reduction) {
  const bool floating = drivers::IsFloating(dtype);
  if (dtype == TENON_INT16 && !(rank.features & TENON_HAS_INT16)) return false;
  if (reduction == TENON_AVG) return floating && rank.features & TENON_HAS_AVG;
  if (reduction == TENON_PREMUL_SUM) return floating && rank.features & TENON_HAS_PREMUL_SUM;
  return reduction < TENON_BAND || (!floating && rank.features & TENON_HAS_BITWISE);
}

void CheckReduction(Rank& rank, bool scatters, bool in_place, uint64_t count, TenonDtype dtype,
                    int32_t reduction) {
  const uint64_t first = scatters ? rank.rank * count : 0, size = ElementSize(dtype);
  std::vector<double> mine(scatters ? rank.world * count : count), expected(count);
  for (uint64_t i = 0; i < mine.size(); ++i) mine[i] = Value(rank.rank, i, dtype);
  for (uint64_t i = 0; i < count; ++i)
    expected[i] = Reduced(rank.world, first + i, dtype, reduction);
  const TenonBuffer in = rank.driver.Upload(rank.launch, Encode(mine, dtype));
  const TenonBuffer out = in_place ? Offset(in, first * size) : rank.driver.Allocate(count * size);
  ASSERT_TRUE(Ok(
      rank.Run(Request{scatters ? &TenonCollectives::reduce_scatter : &TenonCollectives::all_reduce,
                       out, in, count, dtype, reduction, 0, rank.rank + 0.5})));
  EXPECT_TRUE(Decode(rank.driver.Download<char>(rank.launch, out, count * size), dtype) ==
              Decode(Encode(expected, dtype), dtype))
      << count << " of dtype " << dtype << ", reduction " << reduction << ", scatters " << scatters
      << ", in place " << in_place << ", rank " << rank.rank << " of " << rank.world;
}

class Collectives : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!driver_.collectives) GTEST_SKIP() << "the driver has no collectives";
  }

  Bytes Read(const Rank& rank, const TenonBuffer& buffer, size_t bytes) {
    return driver_.Download<char>(rank.launch, buffer, bytes);
  }

  Driver driver_;
};

TEST_F(Collectives, ReduceEveryDtypeInEveryWayAndRoundOnce) {
  for (const int32_t world : {1, 2, 3, 4}) {
    OnRanks(driver_, world, [](Rank& rank) {
      for (TenonDtype dtype = TENON_UINT8; dtype <= TENON_FLOAT64; ++dtype) {
        for (int32_t reduction = TENON_SUM; reduction <= TENON_BXOR; ++reduction) {
          if (!Offers(rank, dtype, reduction)) continue;
          rank.may_block = (dtype + rank.rank) % 3 != 0;
          CheckReduction(rank, false, reduction % 2, 1091, dtype, reduction);
          CheckReduction(rank, true, dtype % 2, 67, dtype, reduction);
        }
      }
    });
  }
}

TEST_F(Collectives, ReduceAnyLength) {
  for (const int32_t world : {1, 2, 3}) {
    OnRanks(driver_, world, [](Rank& rank) {
      for (const uint64_t count : {0, 1, 4097, 20'001, 70'001}) {
        for (const bool in_place : {false, true}) {
          const TenonDtype dtype = in_place ? TENON_FLOAT64 : TENON_BFLOAT16;
          CheckReduction(rank, false, in_place, count * rank.world - (count > 1), dtype, TENON_SUM);
          CheckReduction(rank, true, in_place, count, dtype, TENON_SUM);
        }
      }
      CheckReduction(rank, false, rank.world == 2, 140'001 * rank.world + 1, TENON_INT64,
                     TENON_MAX);
    });
  }
}

TEST_F(Collectives, KeepNanInMinimaAndMaxima) {
  OnRanks(driver_, 3, [&](Rank& rank) {
    for (TenonDtype dtype = TENON_FLOAT16; dtype <= TENON_FLOAT64; ++dtype) {
      for (const int32_t reduction : {TENON_MIN, TENON_MAX}) {
        std::vector<double> values(39, rank.rank == 1 ? -INFINITY : INFINITY);
        for (size_t i = rank.rank; i < values.size(); i += 4) values[i] = NAN;
        const TenonBuffer buffer = driver_.Upload(rank.launch, Encode(values, dtype));
        ASSERT_TRUE(Ok(rank.Run(
            Request{&TenonCollectives::all_reduce, buffer, buffer, 39, dtype, reduction})));
        values = Decode(Read(rank, buffer, 39 * ElementSize(dtype)), dtype);
        for (size_t i = 0; i < values.size(); ++i) {
          const double extreme = reduction == TENON_MIN ? -INFINITY : INFINITY;
          EXPECT_TRUE(i % 4 == 3 ? values[i] == extreme : std::isnan(values[i]))
              << dtype << " " << i;
        }
      }
    }
  });
}

TEST_F(Collectives, GiveEveryRankTheSameBitsEveryTime) {
  for (const uint64_t count : {100, 120'000}) {
    std::vector<Bytes> results(6);
    OnRanks(driver_, 3, [&](Rank& rank) {
      std::vector<float> values(count);
      for (uint64_t i = 0; i < count; ++i) values[i] = std::tan(i * 3.0 + rank.rank);
      for (const int round : {0, 1}) {
        rank.may_block = (round + rank.rank) % 2;
        const TenonBuffer buffer = driver_.Upload(rank.launch, values);
        ASSERT_TRUE(Ok(rank.Run(
            Request{&TenonCollectives::all_reduce, buffer, buffer, count, TENON_FLOAT32})));
        results[round * 3 + rank.rank] = Read(rank, buffer, count * 4);
      }
    });
    EXPECT_EQ(std::ranges::count(results, results[0]), 6);
  }
}

TEST_F(Collectives, MoveBytesOfAnyLength) {
  for (const int32_t world : {1, 2, 3}) {
    OnRanks(driver_, world, [&](Rank& rank) {
      for (const uint64_t count : {0, 1, 1001, 300'001}) {
        rank.may_block = count % 1000 == 1;
        const Bytes all = Noise(count, world * count), mine = Part(all, rank.rank, count);
        const TenonBuffer apart = driver_.Upload(rank.launch, mine);
        for (const bool in_place : {false, true}) {
          const TenonBuffer out = driver_.Allocate(all.size());
          const TenonBuffer in = in_place ? Offset(out, rank.rank * count) : apart;
          driver_.Write(rank.launch, in, mine.data(), count);
          ASSERT_TRUE(Ok(rank.Run(Request{&TenonCollectives::all_gather, out, in, count})));
          EXPECT_TRUE(Read(rank, out, all.size()) == all) << count;
        }

        ASSERT_TRUE(Ok(rank.Run(Request{.function = &TenonCollectives::broadcast,
                                        .out = apart,
                                        .count = count,
                                        .root = world - 1})));
        EXPECT_TRUE(Read(rank, apart, count) == Part(all, world - 1, count)) << count;

        if (!driver_.collectives->all_to_all) continue;
        const TenonBuffer in = driver_.Upload(rank.launch, Noise(rank.rank, all.size()));
        const TenonBuffer out = driver_.Allocate(all.size());
        ASSERT_TRUE(Ok(rank.Run(Request{&TenonCollectives::all_to_all, out, in, count})));
        const Bytes found = Read(rank, out, all.size());
        for (int32_t peer = 0; peer < world; ++peer) {
          EXPECT_TRUE(Part(found, peer, count) == Part(Noise(peer, all.size()), rank.rank, count));
        }
      }
    });
  }
}

TEST_F(Collectives, QueueWithoutWaitingAndHoldBackLaterWork) {
  std::latch queued(1);
  OnRanks(driver_, 2, [&](Rank& rank) {
    rank.may_block = false;
    const Request sum = rank.Sum(rank.rank + 1);
    const TenonLaunch other = driver_.NewLaunch(), idle = driver_.NewLaunch();
    TenonEvent* event = driver_.NewEvent();
    if (rank.rank == 1) queued.wait();
    for (int round = 0; round < 10; ++round) EXPECT_TRUE(Ok(rank.Start(sum)));
    EXPECT_TRUE(Ok(driver_.runtime->event_record(driver_.context, event, rank.launch.stream)));
    EXPECT_TRUE(Ok(driver_.runtime->stream_wait_event(driver_.context, other.stream, event)));
    if (rank.rank == 0) {
      EXPECT_EQ(driver_.runtime->event_wait(driver_.context, event, 0), TENON_PENDING);
      EXPECT_EQ(driver_.Wait(other, 1'000'000), TENON_PENDING);
      EXPECT_TRUE(Ok(driver_.Wait(idle, 0)));
      queued.count_down();
    }
    EXPECT_EQ(driver_.Download<int32_t>(other, sum.out, 1)[0], 3 << 9);
  });
}

TEST_F(Collectives, OnTwoGroupsMayBeQueuedInOppositeOrders) {
  TenonStore store;
  OnRanks(driver_, 2, [&](Rank& rank) {
    Rank twin(driver_, store, rank.rank, 2);
    rank.may_block = twin.may_block = false;
    const Request ones = rank.Sum(1), tens = twin.Sum(10);
    for (const int turn : {0, 1}) {
      ASSERT_TRUE(Ok(turn == rank.rank ? rank.Start(ones) : twin.Start(tens)));
    }
    EXPECT_EQ(rank.FirstOf(ones.out), 2);
    EXPECT_EQ(twin.FirstOf(tens.out), 20);
  });
}

TEST_F(Collectives, AndExchangesOnOneStreamRunInOrder) {
  OnRanks(driver_, 2, [&](Rank& rank) {
    rank.may_block = false;
    const Request sum = rank.Sum(rank.rank + 1);
    const TenonBuffer copy = driver_.Allocate(16);
    const int32_t peer = 1 - rank.rank;
    for (int round = 0; round < 10; ++round) {
      ASSERT_TRUE(Ok(rank.Start({{true, peer, 0, sum.out, 16}, {false, peer, 0, copy, 16}})));
      ASSERT_TRUE(
          Ok(rank.Start(Request{.out = sum.out, .in = copy, .count = 4, .dtype = TENON_INT32})));
    }
    EXPECT_EQ(rank.FirstOf(sum.out), 3 << 9);
  });
}

TEST_F(Collectives, ExchangeWithEveryPeerAtOnce) {
  OnRanks(driver_, 3, [&](Rank& rank) {
    for (const uint64_t bytes : {uint64_t{0}, uint64_t{13}, kLarge}) {
      rank.may_block = rank.rank == 1;
      std::vector<Transfer> transfers;
      for (const bool is_send : {true, false}) {
        for (const int32_t step : {1, 2}) {
          const int32_t peer = (rank.rank + step) % 3;
          const Bytes data = is_send ? Noise(rank.rank * 3 + peer, bytes) : Bytes(bytes);
          transfers.push_back({is_send, peer, 0, driver_.Upload(rank.launch, data), bytes});
        }
      }
      ASSERT_TRUE(Ok(rank.Run(transfers)));
      for (const Transfer& each : {transfers[2], transfers[3]}) {
        EXPECT_TRUE(Read(rank, each.data, bytes) == Noise(each.peer * 3 + rank.rank, bytes));
      }
    }
  });
}

TEST_F(Collectives, PassAWaitingExchange) {
  OnRanks(driver_, 2, [&](Rank& rank) {
    rank.may_block = false;
    const TenonLaunch side = driver_.NewLaunch();
    const TenonBuffer data = driver_.Upload(rank.launch, Noise(rank.rank, kLarge));
    const std::vector<Transfer> transfer = {{rank.rank == 0, 1 - rank.rank, 0, data, kLarge}};
    const Request sum = rank.Sum(1);
    for (const int turn : {0, 1}) {
      ASSERT_TRUE(Ok(turn == rank.rank ? rank.Start(transfer, &side) : rank.Run(sum)));
    }
    EXPECT_TRUE(driver_.Download<char>(side, data, kLarge) == Noise(0, kLarge));
    EXPECT_EQ(rank.FirstOf(sum.out), 2);
  });
}

TEST_F(Collectives, ReceiveTagsInAnyOrderAndOneTagInItsOwn) {
  OnRanks(driver_, 2, [&](Rank& rank) {
    if (!(rank.features & TENON_HAS_TAGS)) GTEST_SKIP() << "the driver has no tags";
    const std::vector<int32_t> tags = {7, -2, 7, 0};
    const std::vector<uint64_t> sizes = {kLarge, 0, 5, kLarge};
    std::vector<Transfer> transfers;
    for (const int i : rank.rank == 0 ? std::vector{0, 1, 2, 3} : std::vector{3, 1, 0, 2}) {
      const Bytes data = rank.rank == 0 ? Noise(i, sizes[i]) : Bytes(sizes[i]);
      transfers.push_back(
          {rank.rank == 0, 1 - rank.rank, tags[i], driver_.Upload(rank.launch, data), sizes[i]});
      if (rank.rank == 0) continue;
      ASSERT_TRUE(Ok(rank.Run({transfers.back()})));
      EXPECT_TRUE(Read(rank, transfers.back().data, sizes[i]) == Noise(i, sizes[i])) << i;
    }
    if (rank.rank == 0) {
      ASSERT_TRUE(Ok(rank.Run(transfers)));
    }
  });
}

TEST_F(Collectives, ReceiveFromAnySource) {
  OnRanks(driver_, 3, [&](Rank& rank) {
    if (!(rank.features & TENON_HAS_ANY_SOURCE)) GTEST_SKIP() << "the driver has no any-source";
    const TenonBuffer data = driver_.Upload(rank.launch, Noise(rank.rank, kLarge));
    if (rank.rank != 0) {
      ASSERT_TRUE(Ok(rank.Run({{true, 0, 0, data, kLarge}})));
      return;
    }
    int32_t sources[2] = {};
    for (int32_t& source : sources) {
      ASSERT_TRUE(Ok(rank.Run({{false, TENON_ANY_SOURCE, 0, data, kLarge, &source}})));
      EXPECT_TRUE(Read(rank, data, kLarge) == Noise(source, kLarge));
    }
    EXPECT_EQ(sources[0] * sources[1], 2);
  });
}

}  // namespace
}  // namespace tenon::testing
