#include <gtest/gtest.h>
#include <tenon/driver.h>

extern "C" size_t RuntimeSizeInC();

namespace {

TEST(Header, MeansTheSameInCAndCpp) { EXPECT_EQ(RuntimeSizeInC(), sizeof(TenonRuntime)); }

TEST(Header, AsksForAtMostTwentyRuntimeFunctions) {
  EXPECT_LE((sizeof(TenonRuntime) - sizeof(size_t)) / sizeof(void*), 20U);
}

}  // namespace
