// Times the device's work for a profiler.
//
// Drivers need no tracing of their own: while a trace runs, each piece of work is put between two
// timed events on its stream. Work that begins within other work on the same thread is part of it.
#ifndef TENON_DEVICE_STREAM_TRACE_H_
#define TENON_DEVICE_STREAM_TRACE_H_

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "device/stream/stream.h"

namespace tenon {

enum class WorkKind : uint8_t { kDriver, kBorrowed, kStaged, kGenerated, kCollective, kCopy };

// Where the user asked for some work. Times are Unix nanoseconds, and ids are the profiler's.
struct TraceOrigin {
  // Cheap, and empty, while no trace runs.
  static TraceOrigin Here();

  uint64_t scope = 0;       // The innermost operator or annotation, or 0.
  uint64_t annotation = 0;  // The innermost annotation, or 0.
  int32_t thread = 0;
  int64_t time = 0;
};

struct TraceRecord {
  std::string name;
  WorkKind kind;
  Stream stream;
  TraceOrigin origin;
  int64_t start = 0, end = 0;
};

// Covers what is put on `stream`, or done in its place, during its life.
class TracedWork {
 public:
  TracedWork(Stream stream, const char* name, WorkKind kind, const TraceOrigin* origin = nullptr) {
    if (tracing.load(std::memory_order_relaxed)) [[unlikely]] {
      Begin(stream, name, kind, origin);
    }
  }
  TracedWork(const TracedWork&) = delete;
  TracedWork& operator=(const TracedWork&) = delete;
  ~TracedWork() {
    if (open_ != nullptr) End();
  }

  // Leaves it out of the trace, as for a kernel that declined.
  void Drop() noexcept;
  // The thread's further work is no part of it, and it may end on any thread.
  void Detach() noexcept;

  struct Open;
  static inline std::atomic<bool> tracing = false;

 private:
  void Begin(Stream stream, const char* name, WorkKind kind, const TraceOrigin* origin);
  void End() noexcept;

  Open* open_ = nullptr;
};

void StartTrace();
// Gives unfinished work a few seconds, and then leaves it out. A failure of that work is kept for
// the user's next wait.
std::vector<TraceRecord> StopTrace();

// The profiler says which of its scopes the calling thread is in.
enum class ScopeKind : uint8_t { kOperator, kAnnotation };
void EnterTraceScope(ScopeKind kind, uint64_t id);
void LeaveTraceScope(ScopeKind kind);

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_TRACE_H_
