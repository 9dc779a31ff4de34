// Level 1, as any driver that reads TENON_DEVICE_COUNT must behave.
#include <chrono>
#include <numeric>
#include <thread>

#include "tests/drivers/fake_core.h"

namespace tenon::testing {
namespace {

std::vector<int32_t> Ramp(size_t count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), 1);
  return values;
}

TEST(Runtime, CountsDevicesFromTheEnvironment) {
  const auto count = [](const char* setting, const char* ranks) {
    const ScopedSetting devices("TENON_DEVICE_COUNT", setting), world("LOCAL_WORLD_SIZE", ranks);
    return Driver().device_count;
  };
  EXPECT_EQ(count(nullptr, nullptr), 2);
  EXPECT_EQ(count(nullptr, "1"), 2);
  EXPECT_EQ(count(nullptr, "5"), 5);
  EXPECT_EQ(count(nullptr, "500"), 127);
  EXPECT_EQ(count("", "many"), 2);
  EXPECT_EQ(count("1", "5"), 1);
}

TEST(Runtime, NamesAMalformedDeviceCount) {
  for (const char* value : {"two", "0", "-1", "128", "2.5", "3 ", "99999999999999999999"}) {
    const ScopedSetting devices("TENON_DEVICE_COUNT", value);
    TenonContext* context = nullptr;
    int32_t count = 0;
    EXPECT_TRUE(Fails(LoadDriver().runtime->start(FakeCore(), &context, &count), TENON_INVALID,
                      {"TENON_DEVICE_COUNT", '"' + std::string(value) + '"'}));
  }
}

TEST(Runtime, RefusesMoreMemoryThanThereIsAndGoesOn) {
  Driver driver;
  TenonDeviceInfo info{sizeof(TenonDeviceInfo)};
  ASSERT_TRUE(Ok(driver.runtime->device_info(driver.context, 0, &info)));
  uint64_t free = 0;
  ASSERT_TRUE(Ok(driver.runtime->free_memory(driver.context, 0, &free)));
  EXPECT_GT(free, 0);
  EXPECT_LE(free, info.total_memory);
  for (const uint64_t bytes : {info.total_memory + 1, UINT64_MAX}) {
    TenonMemory* memory = nullptr;
    void* address = nullptr;
    EXPECT_EQ(driver.runtime->allocate(driver.context, 0, bytes, &memory, &address),
              TENON_OUT_OF_MEMORY);
  }
  EXPECT_EQ(reinterpret_cast<uintptr_t>(driver.Allocate(100).address) % info.alignment, 0);
}

TEST(Runtime, CopiesAtOffsetsAndOfAnySize) {
  Driver driver;
  const TenonLaunch launch = driver.NewLaunch();
  for (const size_t count : {0, 1, 1000, 700'001}) {
    const TenonBuffer from = driver.Upload(launch, Ramp(count + 1));
    const TenonBuffer to = driver.Upload(launch, std::vector<int32_t>(count + 3));
    const TenonBuffer source = Offset(from, 4), target = Offset(to, 8);
    ASSERT_TRUE(Ok(driver.runtime->copy(driver.context, &launch, &target, &source, count * 4)));
    std::vector<int32_t> expected = Ramp(count + 1);
    expected[0] = 0;
    expected.insert(expected.begin(), 0);
    expected.push_back(0);
    EXPECT_TRUE(driver.Download<int32_t>(launch, to, count + 3) == expected) << count;
  }
}

TEST(Runtime, PitchedCopiesLeaveTheGaps) {
  Driver driver;
  if (!driver.runtime->copy_pitched) GTEST_SKIP() << "the driver has no pitched copy";
  const TenonLaunch launch = driver.NewLaunch();
  const TenonBuffer from = driver.Upload(launch, Ramp(9));
  const TenonBuffer to = driver.Upload(launch, std::vector<int32_t>(12));
  ASSERT_TRUE(Ok(driver.runtime->copy_pitched(driver.context, &launch, &to, 16, &from, 12, 8, 3)));
  EXPECT_EQ(driver.Download<int32_t>(launch, to, 12),
            (std::vector<int32_t>{1, 2, 0, 0, 4, 5, 0, 0, 7, 8, 0, 0}));
}

TEST(Runtime, EventsOrderStreamsUsedFromManyThreads) {
  Driver driver;
  const TenonLaunch producer = driver.NewLaunch();
  const std::vector<int32_t> values = Ramp(1000);
  const auto hand_over = [&] {
    const TenonLaunch consumer = driver.NewLaunch();
    TenonEvent* event = driver.NewEvent();
    EXPECT_TRUE(Ok(driver.runtime->event_wait(driver.context, event, 0)));
    for (int round = 0; round < 10; ++round) {
      const TenonBuffer buffer = driver.Allocate(4000), host = HostBuffer(values.data());
      ASSERT_TRUE(Ok(driver.runtime->copy(driver.context, &producer, &buffer, &host, 4000)));
      ASSERT_TRUE(Ok(driver.runtime->event_record(driver.context, event, producer.stream)));
      ASSERT_TRUE(Ok(driver.runtime->stream_wait_event(driver.context, consumer.stream, event)));
      EXPECT_TRUE(driver.Download<int32_t>(consumer, buffer, 1000) == values);
    }
  };
  const std::jthread first(hand_over), second(hand_over), third(hand_over);
}

TEST(Runtime, TimedEventsMeasureTheTimeBetweenThem) {
  Driver driver;
  if (!driver.runtime->event_elapsed) GTEST_SKIP() << "the driver has no timed events";
  const TenonLaunch launch = driver.NewLaunch();
  TenonEvent *start = driver.NewEvent(true), *end = driver.NewEvent(true);
  const auto before = std::chrono::steady_clock::now();
  for (TenonEvent* event : {start, end}) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    ASSERT_TRUE(Ok(driver.runtime->event_record(driver.context, event, launch.stream)));
    ASSERT_TRUE(Ok(driver.runtime->event_wait(driver.context, event, TENON_FOREVER)));
  }
  const std::chrono::duration<double, std::milli> whole = std::chrono::steady_clock::now() - before;
  double milliseconds = 0;
  ASSERT_TRUE(Ok(driver.runtime->event_elapsed(driver.context, start, end, &milliseconds)));
  EXPECT_GE(milliseconds, 10);
  EXPECT_LE(milliseconds, whole.count());
}

}  // namespace
}  // namespace tenon::testing
