// What collectives and messages share: the threads and streams on which a job runs.
#ifndef TENON_DISTRIBUTED_CHANNEL_RUN_JOB_H_
#define TENON_DISTRIBUTED_CHANNEL_RUN_JOB_H_

#include <c10/core/StreamGuard.h>
#include <c10/util/FunctionRef.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "device/stream/event.h"
#include "device/stream/trace.h"
#include "distributed/health/watchdog.h"
#include "distributed/transport/transport.h"

namespace tenon {

// Pending messages leave the device this many streams.
inline constexpr int kSpareStreams = 512;

// Runs the part of a job that belongs to the caller. If it throws, the channel fails.
void RunHere(Watchdog& watchdog, Job& job, c10::function_ref<void()> run);
// The same for the rest of a job, on a background thread. It does not throw.
void RunInBackground(Watchdog& watchdog, Job& job, c10::function_ref<void()> run);
// As Synchronize, but the channel's failure ends it too.
void WaitForStream(const Watchdog& watchdog, Stream stream);

// Streams that nothing else uses, by device.
using LeasedStreams = std::map<c10::DeviceIndex, StreamLease>;

// These take any device, and do nothing for the CPU.
std::optional<Stream> CurrentStream(c10::Device device);
c10::OptionalStreamGuard UseLeasedStream(LeasedStreams& streams, c10::Device device);
std::shared_ptr<Event> MarkCurrentStream(c10::Device device);
void BlockCurrentStream(const Event& ready, c10::Device device);
void KeepForCurrentStream(const at::Tensor& tensor);
// Marks the end of a job's work on the current streams. Null on the CPU, where it is done.
std::shared_ptr<Event> MarkEnd(c10::Device device, const Transport& transport);
// For the profiler.
std::optional<TracedWork> Trace(const Job& job, const TraceOrigin& origin);
// For work that is on no stream. It lasts until the result is dropped, on any thread.
std::shared_ptr<void> TraceAside(const Job& job, const TraceOrigin& origin);

// Closing a channel drops its transports while other threads may be starting calls. This returns
// `transport` as read under `mutex`, and throws if it is gone.
std::shared_ptr<Transport> OpenTransport(const std::shared_ptr<Transport>& transport,
                                         std::mutex& mutex, const Membership& group);

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_CHANNEL_RUN_JOB_H_
