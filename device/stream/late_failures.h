// Failures of queued work, which a driver reports once, to whichever wait or poll comes first.
//
// Every question to the driver hands what it finds to this one place, and never throws it. A
// failure spoils the work that was queued behind it, on its stream and on streams that waited for
// that one, until it is first raised. It is then raised once in each thread that
// - queued some of that work,
// - waits, or has a stream wait, for that work and for nothing newer, or
// - uses a tensor that the work made or wrote.
// So a prefetching thread cannot take the training thread's error, and a thread that had no part in
// it never sees a stale one.
#ifndef TENON_DEVICE_STREAM_LATE_FAILURES_H_
#define TENON_DEVICE_STREAM_LATE_FAILURES_H_

#include <atomic>
#include <cstdint>
#include <exception>

namespace tenon {

// Grows whenever a failure is found.
inline std::atomic<uint64_t> failures_found = 0;

bool CallerMayBeOwedSlow();
// False if the calling thread has been told of every failure. It is cheap.
inline bool CallerMayBeOwed() { return failures_found != 0 && CallerMayBeOwedSlow(); }

// For work of `thread` that failed before it reached a stream: any wait for the device raises it.
// Calls with the same `source` add threads to one failure.
void AddFailure(std::exception_ptr source, uint64_t thread);
// The calling thread has learned of it another way.
void AcknowledgeFailure(const std::exception_ptr& source);
// The calling thread throws away the results of all its earlier work, but not of other threads'.
void AcknowledgeOwnFailures();

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_LATE_FAILURES_H_
