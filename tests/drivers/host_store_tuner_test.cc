#include "drivers/host/collectives/store_tuner.h"
#include "gtest/gtest.h"

namespace tenon::host {
namespace {

constexpr uint64_t kTrial = StoreTuner::kTrialCalls, kPeriod = StoreTuner::kPeriod;

// How many calls of a period stream. The call numbered `interrupted` takes very long.
uint64_t Streamed(StoreTuner& tuner, double ordinary, double streaming,
                  uint64_t interrupted = kPeriod) {
  uint64_t count = 0;
  for (uint64_t call = 0; call < kPeriod; ++call) {
    const bool streams = tuner.streams();
    count += streams ? 1 : 0;
    tuner.Record((streams ? streaming : ordinary) + (call == interrupted ? 1e3 : 0));
  }
  return count;
}

TEST(StoreTuner, FollowsTheFasterWayAsItChanges) {
  StoreTuner tuner;
  EXPECT_EQ(Streamed(tuner, 1, 2), kTrial);
  EXPECT_EQ(Streamed(tuner, 6, 3), kPeriod - kTrial);
  EXPECT_EQ(Streamed(tuner, 4, 8), kTrial);
}

TEST(StoreTuner, IgnoresOneSlowCall) {
  for (uint64_t interrupted = 0; interrupted < 3 * kTrial; ++interrupted) {
    StoreTuner tuner;
    EXPECT_EQ(Streamed(tuner, 1, 2, interrupted), kTrial);
    EXPECT_EQ(Streamed(tuner, 2, 1, interrupted), kPeriod - kTrial);
  }
}

}  // namespace
}  // namespace tenon::host
