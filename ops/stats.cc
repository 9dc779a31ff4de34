#include "ops/stats.h"

#include <c10/util/Exception.h>

#include <cstdlib>
#include <map>
#include <mutex>

#include "device/driver/loader.h"

namespace tenon {
namespace {

enum class Staging { kWarn, kError, kQuiet };
Staging staging = Staging::kWarn;

std::mutex& mutex = *new std::mutex;
auto& counters = *new std::map<std::string, OpCounter>;

}  // namespace

OpCounter& OpCounter::Of(const std::string& name) {
  const std::scoped_lock lock(mutex);
  const auto [found, is_new] = counters.try_emplace(name);
  if (is_new) found->second.name_ = name;
  return found->second;
}

void OpCounter::AllowStaging() {
  const std::string& driver = UseDriver().name;
  TORCH_CHECK(staging != Staging::kError, name_, ": the ", driver,
              " driver has no kernel for this call, and TENON_STAGING=error forbids running it on "
              "the CPU.");
  if (staging == Staging::kWarn) {
    TORCH_WARN_ONCE(name_, ": the ", driver,
                    " driver has no kernel for this call, so it is staged: copied to the CPU, run "
                    "there and copied back. This is said once; torch.",
                    kTenon,
                    ".op_stats() lists all "
                    "that was staged.");
  }
}

void OpCounter::Count(Route route, Clock::time_point start, int64_t staged_bytes) {
  Totals& totals = totals_[static_cast<size_t>(route)];
  totals.calls.fetch_add(1, std::memory_order_relaxed);
  totals.nanoseconds.fetch_add(std::chrono::nanoseconds(Clock::now() - start).count(),
                               std::memory_order_relaxed);
  if (staged_bytes != 0) totals.bytes.fetch_add(staged_bytes, std::memory_order_relaxed);
}

std::vector<OpCounter::Row> OpCounter::Report() {
  static constexpr std::array kRoutes{"driver", "portable", "borrowed", "staged"};
  const std::scoped_lock lock(mutex);
  std::vector<Row> rows;
  for (const auto& [name, counter] : counters) {
    for (size_t route = 0; route < kRoutes.size(); ++route) {
      const Totals& totals = counter.totals_[route];
      if (totals.calls == 0) continue;
      rows.emplace_back(name, kRoutes[route], totals.calls, totals.bytes,
                        double(totals.nanoseconds) * 1e-9);
    }
  }
  return rows;
}

void OpCounter::Reset() {
  const std::scoped_lock lock(mutex);
  for (auto& [name, counter] : counters) {
    for (Totals& totals : counter.totals_) totals.calls = totals.bytes = totals.nanoseconds = 0;
  }
}

std::string ReadStagingSetting() {
  const char* given = std::getenv("TENON_STAGING");
  const std::string value = given != nullptr ? given : "";
  if (value == "error") {
    staging = Staging::kError;
  } else if (value == "quiet") {
    staging = Staging::kQuiet;
  } else if (!value.empty() && value != "warn") {
    return "TENON_STAGING must be warn, quiet or error, but is '" + value + "'.";
  }
  return "";
}

}  // namespace tenon
