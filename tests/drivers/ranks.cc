#include "tests/drivers/ranks.h"

#include <thread>

namespace tenon::testing {

void OnRanks(Driver& driver, int32_t world, const std::function<void(Rank&)>& body,
             int64_t timeout_ns) {
  TenonStore store;
  std::vector<std::jthread> threads;
  threads.reserve(world);
  for (int32_t index = 0; index < world; ++index) {
    threads.emplace_back([&, index] {
      Rank rank(driver, store, index, world, timeout_ns);
      ASSERT_TRUE(Ok(rank.joined));
      body(rank);
    });
  }
}

}  // namespace tenon::testing
