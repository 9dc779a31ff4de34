// The part of late_failures.h that streams and events use. All of it needs HistoryMutex.
#ifndef TENON_DEVICE_STREAM_SPOILED_WORK_H_
#define TENON_DEVICE_STREAM_SPOILED_WORK_H_

#include <exception>

#include "device/stream/history.h"
#include "device/stream/late_failures.h"
#include "device/stream/stream.h"

namespace tenon {

// A wait for `extent` has reported it.
void AddFailure(std::exception_ptr error, const Extent& extent);
// `thread` is putting more on the stream, which may be behind a failure: work, or else a wait.
void SpreadFailures(History& stream, uint64_t thread, const Coverage* awaited);
// The calling thread uses memory that the stream filled at that time. Says if it is spoiled.
bool AdoptFailures(const History& stream, Tick filled);

bool IsSpoiled(const Coverage& coverage);
// The first failure that a wait for `coverage` owes `caller`, or null.
std::exception_ptr FindFailure(const Coverage& coverage, Caller caller);
// The same, and the caller counts as told of them all, unless this is a background thread.
std::exception_ptr TakeFailure(const Coverage& coverage, Caller caller, Wait wait);

// These take the failures that arose in `extent` itself, and not upstream of it.
void AcknowledgeFailures(const Extent& extent);
void ForgetFailures(const Extent& extent);

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_SPOILED_WORK_H_
