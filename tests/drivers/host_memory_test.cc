#include <filesystem>
#include <fstream>
#include <map>

#include "drivers/host/runtime/memory_limits.h"
#include "tests/drivers/helpers.h"

namespace tenon::testing {
namespace {

// The limits of a made-up machine with 1,000 KiB, 800 of them available, and these further files.
std::pair<uint64_t, uint64_t> TotalAndAvailable(std::map<std::string, std::string> files) {
  const TenonStore root;
  files["proc/meminfo"] = "MemTotal:  1000 kB\nMemFree:  5 kB\nMemAvailable:  800 kB\n";
  for (const auto& [name, text] : files) {
    const std::filesystem::path path = root.folder + "/" + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }
  const host::MemoryLimits limits(root.folder);
  return {limits.total(), limits.Available()};
}

TEST(HostMemory, TheTightestCgroupSetsTheLimits) {
  using Sizes = std::pair<uint64_t, uint64_t>;
  EXPECT_EQ(TotalAndAvailable({}), Sizes(1024'000, 819'200));
  EXPECT_EQ(
      TotalAndAvailable({{"proc/self/cgroup", "0::/job/step\n"},
                         {"sys/fs/cgroup/job/step/memory.max", "max\n"},
                         {"sys/fs/cgroup/job/memory.max", "5000\n"},
                         {"sys/fs/cgroup/job/memory.current", "4000\n"},
                         {"sys/fs/cgroup/job/memory.stat", "inactive_file 300\nactive_file 20\n"}}),
      Sizes(5000, 1320));
  EXPECT_EQ(TotalAndAvailable(
                {{"proc/self/cgroup", "5:cpu:/\n4:memory:/unseen/container\n0::/\n"},
                 {"sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n"},
                 {"sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"},
                 {"sys/fs/cgroup/memory/memory.stat", "active_file 1\ntotal_active_file 500\n"}}),
            Sizes(7000, 6500));
}

TEST(HostMemory, LargeAllocationsAreAlignedToHugePages) {
  Driver driver;
  for (const uint64_t mebibytes : {2, 3, 20}) {
    char* address = static_cast<char*>(driver.Allocate(mebibytes << 20).address);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(address) % (2 << 20), 0);
    address[0] = address[(mebibytes << 20) - 1] = 1;
  }
}

TEST(HostMemory, UntouchedAllocationsCountAgainstLaterOnes) {
  Driver driver;
  uint64_t before = 0, after = 0;
  ASSERT_TRUE(Ok(driver.runtime->free_memory(driver.context, 0, &before)));
  driver.Allocate(before / 10 * 7);
  ASSERT_TRUE(Ok(driver.runtime->free_memory(driver.context, 0, &after)));
  EXPECT_LT(after, before / 10 * 7);
  TenonMemory* memory = nullptr;
  void* address = nullptr;
  EXPECT_TRUE(Fails(driver.runtime->allocate(driver.context, 1, before / 10 * 7, &memory, &address),
                    TENON_OUT_OF_MEMORY, {"MiB free"}));
}

}  // namespace
}  // namespace tenon::testing
