// What has been put on each stream, and so which work a wait covers.
//
// A driver says only that some of the work that a wait covered has failed. To know whose results
// that spoils, the core keeps a vector clock: each stream and event has a Coverage, which says how
// far it reaches into every stream that it has waited for.
#ifndef TENON_DEVICE_STREAM_HISTORY_H_
#define TENON_DEVICE_STREAM_HISTORY_H_

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>
#include <tenon/driver.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "device/stream/caller.h"

namespace tenon {

struct History;

// One stream's work up to some point.
struct Extent {
  History* stream;
  // They differ if another thread was queuing work at the time, which may or may not be included.
  Tick certain = 1, possible = 1;
  // The latest work that can fail: of one communicator, and of anything else.
  Tick of_communicator = 0, of_others = 0;
  const void* communicator = nullptr;
  uint64_t version = 0;               // The stream's, if this was all its work.
  std::shared_ptr<TenonEvent> event;  // At the point. Null for a stream's present end.

  // Whether some of its work, other than that of the communicator `trusted`, may yet be reported.
  bool MayFail(const void* trusted = nullptr) const;
};

// The first extent is that of the stream itself.
struct Coverage : c10::SmallVector<Extent, 2> {};

// All but `idle` need HistoryMutex.
struct History {
  // Made with the driver's stream, and never destroyed.
  static History* Create(TenonStream* handle);
  static const std::vector<History*>& All();

  Coverage Snapshot();
  // All work up to `extent` has ended, and its failures are known.
  void MarkChecked(const Extent& extent);

  // These take the lock. A change is a call that puts something on the stream.
  void BeginChange(const Coverage* awaited = nullptr);
  void EndLaunch(const void* communicator);
  void EndWait(const Coverage& awaited);
  Coverage Record(std::shared_ptr<TenonEvent> event, c10::function_ref<void()> record);

  TenonStream* handle = nullptr;
  // Nothing has been put on it since a wait saw its end, so a wait need not ask the driver.
  std::atomic<bool> idle = true;
  Extent own{this};
  Coverage upstream;
  Tick checked = 1;
  // The threads that have queued unchecked work, and when each last did.
  std::vector<std::pair<uint64_t, Tick>> callers;
  int changes_under_way = 0, records_under_way = 0;
  uint32_t failures = 0;  // That have spoiled its work.

 private:
  void EndChange();
};

// It also guards the late failures. It is never held during a wait.
std::mutex& HistoryMutex();

inline bool Extent::MayFail(const void* trusted) const {
  return std::max(of_others, communicator == trusted ? 0 : of_communicator) > stream->checked;
}

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_HISTORY_H_
