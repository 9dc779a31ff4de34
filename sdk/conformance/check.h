// A check runs in processes of its own, one a rank, so that a driver's crash or hang costs only
// that check. The first rank to fail ends it, from any thread and with no clean-up.
//
// A failure names the rule that rules.h gives to the check, or a narrower one that the check names.
#ifndef TENON_SDK_CONFORMANCE_CHECK_H_
#define TENON_SDK_CONFORMANCE_CHECK_H_

#include <algorithm>
#include <chrono>
#include <functional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "sdk/conformance/fake_core.h"

namespace tenon::conformance {

// The started driver in one of a check's processes.
struct Session : Driver {
  using Driver::Driver;

  int rank = 0, world = 1;
  TenonStore* stores = nullptr;  // kStores of them, which the ranks share.
  bool strict = false;
};
inline constexpr int kStores = 5;

struct Check {
  std::string name;  // "group.what"
  std::function<void(Session&)> body;
  int world = 1;
  int patience = 1;  // A factor of the timeout.
  // Runs once the library is loaded. It may change what the core will lend.
  void (*before_start)(const TenonDriver&, TenonCore&) = nullptr;
};
using Checks = std::vector<Check>;

enum class Verdict : char { kPassed = 'P', kFailed = 'F', kAbsent = 'A' };

struct Outcome {
  std::string name;
  Verdict verdict;
  std::string detail;
  double seconds;
};

inline int64_t Count(const std::vector<Outcome>& outcomes, Verdict verdict) {
  return std::ranges::count(outcomes, verdict, &Outcome::verdict);
}

struct Options {
  std::string driver, cache;
  double timeout_s = 60;
  bool strict = false;
  // Names and values of variables. In a value, {} stands for the rank.
  std::vector<std::pair<std::string, std::string>> rank_environment;
};

Outcome Run(const Check& check, const Options& options);

// For the body of a check:

template <typename... Parts>
std::string Join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

[[noreturn]] void Conclude(Verdict verdict, const std::string& detail);
// Fails the check. A null `rule` is the one that it is under. `suspect` is a likely cause.
[[noreturn]] void Breach(const char* rule, const std::string& detail,
                         const char* suspect = nullptr);
// Passes the check unless the process fails to exit. The driver is not stopped.
[[noreturn]] void Exit();
// Forks, and returns in the child. The parent ends as the child does.
void ContinueInChild();

// While it lasts, a failure on any thread, a crash or a hang breaks this rule. Null keeps the rule.
class Under {
 public:
  explicit Under(const char* rule);
  Under(const Under&) = delete;
  ~Under();

 private:
  const char* before_;
};

using Clock = std::chrono::steady_clock;
inline double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// What to print if the check passes.
void Remark(const std::string& detail);

template <typename... Parts>
void Expect(bool holds, const Parts&... complaint) {
  if (!holds) Conclude(Verdict::kFailed, Join(complaint...));
}

template <typename... Parts>
void ExpectRule(const char* rule, bool holds, const Parts&... complaint) {
  if (!holds) Breach(rule, Join(complaint...));
}

// Ends the check as absent unless the driver offers what it needs.
inline void Need(bool offered, const std::string& otherwise = "not offered") {
  if (!offered) Conclude(Verdict::kAbsent, otherwise);
}

// `status` must be `expected`, and come with a message. Clear LastError() before the call.
void ExpectFailure(TenonStatus status, TenonStatus expected, const std::string& what);

using Bytes = std::vector<char>;
Bytes RandomBytes(uint64_t seed, size_t count);
void ExpectBytes(const Bytes& found, const Bytes& expected, const std::string& what);

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_CHECK_H_
