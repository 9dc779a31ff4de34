#include "device/stream/trace.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "device/stream/event.h"

namespace tenon {

struct TracedWork::Open {
  TraceRecord record;
  uint64_t trace;
  Event start{Event::Timing::kOn}, end{Event::Timing::kOn};
  bool detached = false;
};

namespace {

using Clock = std::chrono::steady_clock;
using Work = std::unique_ptr<TracedWork::Open>;

constexpr std::chrono::seconds kPatience{10};

// Drivers tell only the time between two events, so a device's are all measured from this one.
struct Anchor {
  Event event{Event::Timing::kOn};
  int64_t time = 0;
};

struct State {
  std::mutex mutex;
  std::atomic<uint64_t> trace = 0;
  std::map<c10::DeviceIndex, Anchor> anchors;
  std::vector<Work> work;
};

State& state = *new State;

struct Scope {
  ScopeKind kind;
  uint64_t id, trace;
};

thread_local std::vector<Scope> scopes;
thread_local bool inside_work = false;

int64_t Now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

bool DriverTimesEvents() { return UseDriver().runtime.event_elapsed != nullptr; }

bool Reached(const Event& event, Clock::time_point deadline) {
  while (!event.Query()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return true;
}

void AnchorDevice(c10::DeviceIndex device) {
  const std::scoped_lock lock(state.mutex);
  if (state.anchors.contains(device)) return;
  const StreamLease idle(device);
  Anchor anchor{.time = Now()};
  anchor.event.Record(idle.stream());
  Reached(anchor.event, Clock::now() + kPatience);
  state.anchors.emplace(device, std::move(anchor));
}

// Replaces the host's times with the device's, counted from the anchor.
bool Measure(TracedWork::Open& work, const Event& anchor, Clock::time_point deadline) {
  if (!Reached(anchor, deadline) || !Reached(work.start, deadline) ||
      !Reached(work.end, deadline)) {
    return false;
  }
  const auto nanoseconds = [](const Event& from, const Event& to) {
    return std::max<int64_t>(std::llround(from.MillisecondsUntil(to) * 1e6), 0);
  };
  try {
    work.record.start = nanoseconds(anchor, work.start);
    work.record.end = work.record.start + nanoseconds(work.start, work.end);
  } catch (const c10::Error&) {
    return false;
  }
  return true;
}

}  // namespace

TraceOrigin TraceOrigin::Here() {
  if (!TracedWork::tracing.load(std::memory_order_relaxed)) return {};
  TraceOrigin origin{.thread = gettid(), .time = Now()};
  for (const Scope& scope : scopes) {
    if (scope.trace != state.trace) continue;
    origin.scope = scope.id;
    if (scope.kind == ScopeKind::kAnnotation) origin.annotation = scope.id;
  }
  return origin;
}

void TracedWork::Begin(Stream stream, const char* name, WorkKind kind, const TraceOrigin* origin) {
  // An origin with no time is from before the trace.
  if (inside_work || (origin != nullptr && origin->time == 0)) return;
  if (DriverTimesEvents()) AnchorDevice(stream.device_index());
  auto open = std::make_unique<Open>(
      TraceRecord{name, kind, stream, origin != nullptr ? *origin : TraceOrigin::Here(), Now()},
      state.trace.load());
  if (DriverTimesEvents()) open->start.Record(stream);
  open_ = open.release();
  inside_work = true;
}

void TracedWork::End() noexcept {
  Work work(std::exchange(open_, nullptr));
  if (!work->detached) inside_work = false;
  try {
    work->record.end = Now();
    if (DriverTimesEvents()) work->end.Record(work->record.stream);
    const std::scoped_lock lock(state.mutex);
    if (tracing && work->trace == state.trace) state.work.push_back(std::move(work));
  } catch (const std::exception&) {
    // A driver that fails here fails the user's next call too.
    return;
  }
}

void TracedWork::Drop() noexcept {
  if (open_ == nullptr) return;
  delete std::exchange(open_, nullptr);
  inside_work = false;
}

void TracedWork::Detach() noexcept {
  if (open_ == nullptr) return;
  open_->detached = true;
  inside_work = false;
}

void StartTrace() {
  if (LoadedDriver() == nullptr || InBadFork()) return;
  const std::scoped_lock lock(state.mutex);
  ++state.trace;
  state.anchors.clear();
  state.work.clear();
  TracedWork::tracing = true;
}

std::vector<TraceRecord> StopTrace() {
  if (!TracedWork::tracing.exchange(false) || InBadFork()) return {};
  std::unique_lock lock(state.mutex);
  std::map<c10::DeviceIndex, Anchor> anchors = std::exchange(state.anchors, {});
  const std::vector<Work> all = std::exchange(state.work, {});
  lock.unlock();

  std::vector<TraceRecord> records;
  if (all.empty()) return records;
  if (!DriverTimesEvents()) {
    TORCH_WARN_ONCE("The ", UseDriver().name, " driver cannot time events, so the profiler's ",
                    "device times are those that the host took to queue the work.");
    for (const Work& work : all) records.push_back(std::move(work->record));
    return records;
  }
  const Clock::time_point deadline = Clock::now() + kPatience;
  for (const Work& work : all) {
    Anchor& anchor = anchors[work->record.stream.device_index()];
    if (!Measure(*work, anchor.event, deadline)) continue;
    // The device reached the anchor some time after the host recorded it. No work can have started
    // before it was asked for, and work on an idle stream makes that bound a tight one.
    anchor.time = std::max(anchor.time, work->record.origin.time - work->record.start);
    records.push_back(std::move(work->record));
  }
  for (TraceRecord& record : records) {
    record.start += anchors[record.stream.device_index()].time;
    record.end += anchors[record.stream.device_index()].time;
  }
  if (records.size() < all.size()) {
    TORCH_WARN("The profile lacks ", all.size() - records.size(), " pieces of device work that ",
               "failed or had not ended. Synchronize every device before the profiler stops.");
  }
  return records;
}

void EnterTraceScope(ScopeKind kind, uint64_t id) {
  // A scope may end on another thread, or after its trace.
  if (!scopes.empty() && scopes.back().trace != state.trace) scopes.clear();
  scopes.push_back({kind, id, state.trace});
}

void LeaveTraceScope(ScopeKind kind) {
  const auto last = std::find_if(scopes.rbegin(), scopes.rend(),
                                 [&](const Scope& scope) { return scope.kind == kind; });
  if (last != scopes.rend()) scopes.erase(std::next(last).base());
}

}  // namespace tenon
