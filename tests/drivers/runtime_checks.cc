// What the bundled drivers that read TENON_DEVICE_COUNT do with it.
#include "tests/drivers/helpers.h"

namespace tenon::testing {
namespace {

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

}  // namespace
}  // namespace tenon::testing
