#include <gtest/gtest.h>

#include <cstddef>

#include "drivers/common/attention.h"

namespace tenon::drivers {
namespace {

TEST(Attention, ReadsNoFieldThatItsCallerMayLack) {
  TenonAttention call{.size = sizeof(call), .causal = 1, .lower_right = 1};
  EXPECT_TRUE(UsesAdditions(Complete(&call)));
  // A driver of minor 0 has copied the fields that it knows, with the core's size.
  EXPECT_FALSE(UsesAdditions(Complete(&call, 0)));
  call.size = offsetof(TenonAttention, lower_right);
  EXPECT_FALSE(UsesAdditions(Complete(&call)));
  EXPECT_EQ(Complete(&call).causal, 1);
}

}  // namespace
}  // namespace tenon::drivers
