// Keeps the device's promises when Tenon's own threads work for the user.
//
// Synchronizing the device must cover work that such a thread has yet to put on a stream. And a
// driver reports a late failure only once: if such a thread got the report, the user's wait would
// succeed and hand over garbage. So the failure is held here, and that wait raises it.
#ifndef TENON_DEVICE_STREAM_LATE_FAILURES_H_
#define TENON_DEVICE_STREAM_LATE_FAILURES_H_

#include <exception>
#include <functional>
#include <memory>

namespace tenon {

// While it lasts, this thread's waits neither wait for announced work nor raise held failures.
class BackgroundScope {
 public:
  BackgroundScope();
  BackgroundScope(const BackgroundScope&) = delete;
  BackgroundScope& operator=(const BackgroundScope&) = delete;
  ~BackgroundScope();

 private:
  bool outer_;
};

// The work counts as queued once the result is dropped.
std::shared_ptr<void> AnnounceWork(int device);
// Waits for what has been announced so far. Ctrl-C ends the wait.
void AwaitAnnouncedWork(int device);

// Returns what `query` does, which must not block. If it throws, that is held and the answer is
// true. No wait can succeed between the two.
bool QueryAndHoldFailure(const void* owner, const std::function<bool()>& query);
// Each owner's first failure is held, until a wait raises it or the owner drops it.
void HoldFailure(const void* owner, std::exception_ptr failure);
void DropHeldFailure(const void* owner);
// For the end of every wait that the driver says has succeeded.
void ThrowHeldFailure();

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_LATE_FAILURES_H_
