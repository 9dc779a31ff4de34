// The one place that asks the driver whether work has ended.
#ifndef TENON_DEVICE_STREAM_DRIVER_WAIT_H_
#define TENON_DEVICE_STREAM_DRIVER_WAIT_H_

#include <tenon/driver.h>

#include <chrono>

namespace tenon {

struct Coverage;

// Whether the event of `coverage` was reached within `timeout`. If so, every failure of the work
// that it covers is among the late failures. Throws only an interrupt.
bool AwaitEvent(const Coverage& coverage, std::chrono::nanoseconds timeout);
// The same for a stream, which does not block.
bool PollStream(const Coverage& coverage, TenonStream* stream);

// Interrupted(), for a driver that may be inside one of those.
bool InterruptedInDriver() noexcept;

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_DRIVER_WAIT_H_
