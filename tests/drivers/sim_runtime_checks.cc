// What the sim driver adds to level 1: settings, real asynchrony, checks on the core, and faults.
#include <cstdlib>

#include "tests/drivers/helpers.h"

namespace tenon::testing {
namespace {

using Words = std::vector<int32_t>;
constexpr char kAnHour[] = "3600000";

// A stream of the highest priority, which is left for `stop` to end.
TenonLaunch SlowLaunch(const Driver& driver) {
  TenonDeviceInfo info{sizeof(TenonDeviceInfo)};
  TenonLaunch launch{sizeof(TenonLaunch), 0, nullptr, "slow"};
  uintptr_t native = 0;
  EXPECT_TRUE(Ok(driver.runtime->device_info(driver.context, 0, &info)));
  EXPECT_TRUE(Ok(driver.runtime->stream_create(driver.context, 0, info.highest_priority,
                                               &launch.stream, &native)));
  return launch;
}

TenonStatus Allocate(const Driver& driver, uint64_t bytes, TenonBuffer* buffer) {
  *buffer = {sizeof(TenonBuffer), 0};
  return driver.runtime->allocate(driver.context, 0, bytes, &buffer->memory, &buffer->address);
}

TenonStatus Copy(const Driver& driver, const TenonLaunch& launch, const TenonBuffer& to,
                 const TenonBuffer& from, uint64_t bytes = 4) {
  return driver.runtime->copy(driver.context, &launch, &to, &from, bytes);
}

TenonEvent* Record(Driver& driver, const TenonLaunch& launch) {
  TenonEvent* event = driver.NewEvent();
  EXPECT_TRUE(Ok(driver.runtime->event_record(driver.context, event, launch.stream)));
  return event;
}

TEST(SimSettings, NameAMalformedValue) {
  const std::pair<const char*, const char*> cases[] = {
      {"TENON_SIM_LEVEL", "4"},       {"TENON_SIM_UNIFIED", "yes"},
      {"TENON_SIM_SEED", "-1"},       {"TENON_SIM_DELAY_US", "1.5"},
      {"TENON_SIM_MEMORY_MB", "0"},   {"TENON_SIM_SLOW_PRIORITY_MS", "long"},
      {"TENON_SIM_FAULT", "copy"},    {"TENON_SIM_FAULT", "copy:0"},
      {"TENON_SIM_FAULT", "copy:1x"}, {"TENON_SIM_FAULT", "copy:1,disk:2"}};
  for (const auto& [name, value] : cases) {
    const ScopedSetting setting(name, value);
    TenonContext* context = nullptr;
    int32_t count = 0;
    EXPECT_TRUE(Fails(LoadDriver().runtime->start(FakeCore(), &context, &count), TENON_INVALID,
                      {name, value}));
  }
}

TEST(SimSettings, LevelChoosesTheTables) {
  for (const int level : {1, 2, 3}) {
    const ScopedSetting setting("TENON_SIM_LEVEL", std::to_string(level).c_str());
    EXPECT_EQ(LoadDriver().kernels != nullptr, level >= 2);
    EXPECT_EQ(LoadDriver().collectives != nullptr, level >= 3);
  }
}

TEST(SimMemory, IsOpaqueAndPoisoned) {
  Driver driver;
  const TenonBuffer buffer = driver.Allocate(8);
  EXPECT_EQ(buffer.address, nullptr);
  EXPECT_EQ(driver.Download<int32_t>(driver.NewLaunch(), buffer, 2), (Words{-1, -1}));
}

TEST(SimMemory, IsAddressableWhenUnified) {
  const ScopedSetting unified("TENON_SIM_UNIFIED", "1");
  Driver driver;
  EXPECT_EQ(*static_cast<int32_t*>(driver.Upload(driver.NewLaunch(), Words{7}).address), 7);
}

TEST(SimMemory, HasALimitThatReleasesRestore) {
  const ScopedSetting limit("TENON_SIM_MEMORY_MB", "3");
  Driver driver;
  TenonBuffer first, second;
  ASSERT_TRUE(Ok(Allocate(driver, 2 << 20, &first)));
  EXPECT_TRUE(
      Fails(Allocate(driver, 2 << 20, &second), TENON_OUT_OF_MEMORY, {"2097152", "1048576"}));
  driver.Allocate(3 << 20, 1);
  ASSERT_TRUE(Ok(driver.runtime->release(driver.context, 0, first.memory)));
  EXPECT_TRUE(Ok(Allocate(driver, 3 << 20, &second)));
}

TEST(SimMemory, RefusesBuffersThatBreakTheAbi) {
  Driver driver;
  const TenonLaunch launch = driver.NewLaunch();
  const TenonBuffer here = driver.Allocate(16), there = driver.Allocate(16, 1);
  EXPECT_TRUE(Fails(Copy(driver, launch, Offset(here, 13), there), TENON_INVALID, {"overrun"}));
  EXPECT_TRUE(Fails(Copy(driver, launch, there, Offset(there, 8)), TENON_INVALID, {"Neither end"}));
  TenonBuffer wrong = there;
  wrong.device = 0;
  EXPECT_TRUE(Fails(Copy(driver, launch, here, wrong), TENON_INVALID, {"memory of device 1"}));
  ASSERT_TRUE(Ok(Allocate(driver, 16, &wrong)));
  ASSERT_TRUE(Ok(driver.runtime->release(driver.context, 0, wrong.memory)));
  EXPECT_TRUE(Fails(Copy(driver, launch, here, wrong), TENON_INVALID, {"not open"}));
}

TEST(SimStreams, AreOrderedByNothingButEvents) {
  const ScopedSetting slow("TENON_SIM_SLOW_PRIORITY_MS", kAnHour);
  const int32_t fresh = 2;
  Driver driver;
  const TenonLaunch held = SlowLaunch(driver), other = driver.NewLaunch();
  TenonBuffer buffer;
  ASSERT_TRUE(Ok(Allocate(driver, 4, &buffer)));
  driver.Write(other, buffer, Words{1}.data(), 4);
  TenonEvent* before = Record(driver, held);
  ASSERT_TRUE(Ok(Copy(driver, held, buffer, HostBuffer(&fresh))));
  EXPECT_EQ(driver.Download<int32_t>(other, buffer, 1), Words{1});
  EXPECT_TRUE(Ok(driver.runtime->event_wait(driver.context, before, 0)));
  EXPECT_EQ(driver.runtime->event_wait(driver.context, Record(driver, held), 1'000'000),
            TENON_PENDING);
  EXPECT_EQ(driver.Wait(held, 0), TENON_PENDING);
  EXPECT_TRUE(Fails(driver.runtime->release(driver.context, 0, buffer.memory), TENON_INVALID,
                    {"queued work"}));

  const TenonLaunch follower = SlowLaunch(driver);
  ASSERT_TRUE(
      Ok(driver.runtime->stream_wait_event(driver.context, follower.stream, Record(driver, held))));
  EXPECT_EQ(driver.Wait(follower, 1'000'000), TENON_PENDING);
}

TEST(SimStreams, WaitForTheRecordThatWasLatestAtTheCall) {
  const ScopedSetting slow("TENON_SIM_SLOW_PRIORITY_MS", "30");
  Driver driver;
  const TenonLaunch held = SlowLaunch(driver), other = driver.NewLaunch(1);
  const TenonBuffer buffer = driver.Allocate(4);
  const int32_t value = 5;
  ASSERT_TRUE(Ok(Copy(driver, held, buffer, HostBuffer(&value))));
  TenonEvent* event = nullptr;
  ASSERT_TRUE(Ok(driver.runtime->event_create(driver.context, 0, 0, &event)));
  ASSERT_TRUE(Ok(driver.runtime->event_record(driver.context, event, held.stream)));
  ASSERT_TRUE(Ok(driver.runtime->stream_wait_event(driver.context, other.stream, event)));
  ASSERT_TRUE(Ok(driver.runtime->event_record(driver.context, event, driver.NewLaunch().stream)));
  ASSERT_TRUE(Ok(driver.runtime->event_destroy(driver.context, event)));
  const TenonBuffer copy = driver.Allocate(4, 1);
  ASSERT_TRUE(Ok(Copy(driver, other, copy, buffer)));
  EXPECT_EQ(driver.Download<int32_t>(other, copy, 1), Words{5});
}

TEST(SimStreams, LetTheProcessExitWithoutStop) {
  const ScopedSetting slow("TENON_SIM_SLOW_PRIORITY_MS", kAnHour);
  const auto exit_while_busy = [] {
    static auto* driver = new Driver();
    driver->Upload(driver->NewLaunch(), Words{1});
    std::exit(Copy(*driver, SlowLaunch(*driver), driver->Allocate(4), driver->Allocate(4)));
  };
  EXPECT_EXIT(exit_while_busy(), ::testing::ExitedWithCode(0), "^$");
}

TEST(SimFaults, FailTheChosenAllocationsAtOnce) {
  const ScopedSetting fault("TENON_SIM_FAULT", "allocation:2,allocation:3");
  Driver driver;
  TenonBuffer buffer;
  for (const TenonStatus expected :
       {TENON_OK, TENON_OUT_OF_MEMORY, TENON_OUT_OF_MEMORY, TENON_OK}) {
    EXPECT_EQ(Allocate(driver, 4, &buffer), expected);
  }
}

TEST(SimFaults, AreReportedOnceByAWaitThatCoversThem) {
  const ScopedSetting fault("TENON_SIM_FAULT", "copy:2");
  Driver driver;
  TenonLaunch launch = driver.NewLaunch();
  const TenonBuffer to = driver.Allocate(4), from = driver.Upload(launch, Words{3});
  TenonEvent* before = Record(driver, launch);
  launch.label = "the second copy";
  ASSERT_TRUE(Ok(Copy(driver, launch, to, from)));
  EXPECT_TRUE(Ok(driver.runtime->event_wait(driver.context, before, TENON_FOREVER)));
  EXPECT_TRUE(Fails(driver.Wait(launch), TENON_FAILED, {"the second copy", "injected copy fault"}));
  EXPECT_TRUE(Ok(driver.Wait(launch)));
  ASSERT_TRUE(Ok(Copy(driver, launch, to, from)));
  EXPECT_EQ(driver.Download<int32_t>(launch, to, 1), Words{3});
}

TEST(SimFaults, ReachAStreamThatWaitedForTheFailedWork) {
  const ScopedSetting fault("TENON_SIM_FAULT", "copy:1");
  Driver driver;
  const TenonLaunch producer = driver.NewLaunch(), consumer = driver.NewLaunch();
  ASSERT_TRUE(Ok(Copy(driver, producer, driver.Allocate(4), driver.Allocate(4))));
  EXPECT_TRUE(Ok(driver.Wait(consumer)));
  ASSERT_TRUE(Ok(driver.runtime->stream_wait_event(driver.context, consumer.stream,
                                                   Record(driver, producer))));
  EXPECT_TRUE(Fails(driver.Wait(consumer), TENON_FAILED, {"injected copy fault"}));
  EXPECT_TRUE(Ok(driver.Wait(producer)));
}

}  // namespace
}  // namespace tenon::testing
