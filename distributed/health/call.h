// What the user asked of a group, and of which one.
#ifndef TENON_DISTRIBUTED_HEALTH_CALL_H_
#define TENON_DISTRIBUTED_HEALTH_CALL_H_

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace tenon {

using Milliseconds = std::chrono::milliseconds;

inline double Seconds(std::chrono::duration<double> time) { return time.count(); }

// A transport's own timeout comes this much after the group's, as a backstop for the watchdog.
inline constexpr Milliseconds kTimeoutGrace{1500};

struct Membership {
  std::string name;
  int rank, world;
  Milliseconds timeout;
};

struct Call {
  const char* name;    // "all_reduce"
  std::string detail;  // "of 1024 float32 values with SUM"
  uint64_t sequence = 0;
  bool may_block = false;

  std::string Title() const { return name + (" #" + std::to_string(sequence)); }
  std::string Describe() const { return detail.empty() ? Title() : Title() + " " + detail; }
};

// A connection among a group's ranks, as the watchdog sees it. Any thread may call it.
class Link {
 public:
  virtual ~Link() = default;
  // Ends its work, pending and future, promptly.
  virtual void Abort(const std::string& reason) = 0;
  virtual std::optional<std::string> Failure() const = 0;
  // Whether it compares the ranks' calls, and so can name the call and the rank at fault itself.
  virtual bool checks_calls() const = 0;
  // Otherwise, whether its failure names two ranks that disagree, so that none is missing.
  virtual bool found_mismatch() const { return false; }
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_HEALTH_CALL_H_
