// Holds a failure of queued work for the user, when one of Tenon's own threads has found it.
//
// A driver reports such a late failure once, to the first wait or query that covers it. Say that an
// asynchronous all-reduce fails, and the watchdog's thread polls its event. That thread takes the
// report, so the user's `loss.item()` would succeed and return garbage. The watchdog therefore
// polls through QueryAndHoldFailure, and the user's next wait raises what is held here.
#ifndef TENON_DEVICE_STREAM_LATE_FAILURES_H_
#define TENON_DEVICE_STREAM_LATE_FAILURES_H_

#include <tenon/driver.h>

#include <exception>
#include <functional>

namespace tenon {

// Returns what `query` does, which must not block. If it throws, that is held and the answer is
// true. No wait can succeed between the two.
bool QueryAndHoldFailure(const void* owner, const std::function<bool()>& query);
// Each owner's first failure is held, until a wait raises it or the owner drops it.
void HoldFailure(const void* owner, std::exception_ptr failure);
void DropHeldFailure(const void* owner);
// Whether a wait of the driver's that returned `status` has finished. Throws its failure, or else
// one that is held.
bool WaitFinished(TenonStatus status, const char* doing);

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_LATE_FAILURES_H_
