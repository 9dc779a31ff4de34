// Counts how each operator ran, and applies TENON_STAGING.
#ifndef TENON_OPS_STATS_H_
#define TENON_OPS_STATS_H_

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace tenon {

enum class Route { kDriver, kPortable, kBorrowed, kStaged };

class OpCounter {
 public:
  using Clock = std::chrono::steady_clock;

  // One for each name, which lives as long as the process.
  static OpCounter& Of(const std::string& name);

  const char* name() const { return name_.c_str(); }
  // Call it before staging: it warns the first time, or throws if staging is forbidden.
  void AllowStaging();
  void Count(Route route, Clock::time_point start, int64_t staged_bytes = 0);

  // Name, route, calls, staged bytes and seconds.
  using Row = std::tuple<std::string, std::string, int64_t, int64_t, double>;
  static std::vector<Row> Report();
  static void Reset();

 private:
  struct Totals {
    std::atomic<int64_t> calls{0}, bytes{0}, nanoseconds{0};
  };

  std::string name_;
  std::array<Totals, 4> totals_;
};

// Returns what is wrong with TENON_STAGING, or nothing.
std::string ReadStagingSetting();

}  // namespace tenon

#endif  // TENON_OPS_STATS_H_
