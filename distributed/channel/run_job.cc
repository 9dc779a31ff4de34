#include "distributed/channel/run_job.h"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <utility>

#include "device/driver/interrupt.h"
#include "device/memory/allocator.h"
#include "device/stream/event.h"
#include "ops/tensors.h"

namespace tenon {

void RunHere(Watchdog& watchdog, Job& job, c10::function_ref<void()> run) {
  try {
    // Collectives write to parameters, and are no part of any graph.
    const at::AutoDispatchBelowADInplaceOrView guard;
    BeginWait();
    run();
  } catch (const c10::Error& error) {
    watchdog.Abandon(job, error);
    watchdog.ThrowIfFailed();
  } catch (const std::runtime_error& error) {
    watchdog.Abandon(job, error);
    watchdog.ThrowIfFailed();
  } catch (const std::exception& interrupt) {
    watchdog.Abandon(job, interrupt);
    throw;
  }
}

void RunInBackground(Watchdog& watchdog, Job& job, c10::function_ref<void()> run) {
  const BackgroundScope background(job.caller);
  const at::AutoDispatchBelowADInplaceOrView guard;
  try {
    at::internal::lazy_init_num_threads();
    run();
  } catch (const std::exception& error) {
    watchdog.AbandonInBackground(job, error);
  }
}

void WaitForStream(const Watchdog& watchdog, Stream stream) {
  Event reached;
  reached.Record(stream);
  while (!reached.WaitAtMost(kWaitSlice)) TORCH_CHECK(!watchdog.failed());
  reached.ThrowIfSpoiled(Caller::Current(), Wait::kImplicit);
}

std::optional<Stream> CurrentStream(c10::Device device) {
  return device.is_cpu() ? std::nullopt : std::optional(Stream::Current(device.index()));
}

c10::OptionalStreamGuard UseLeasedStream(LeasedStreams& streams, c10::Device device) {
  if (device.is_cpu()) return c10::OptionalStreamGuard();
  return c10::OptionalStreamGuard(
      c10::Stream(streams.try_emplace(device.index(), device.index()).first->second.stream()));
}

std::shared_ptr<Event> MarkCurrentStream(c10::Device device) {
  auto event = std::make_shared<Event>();
  if (const auto stream = CurrentStream(device)) event->Record(*stream);
  return event;
}

void BlockCurrentStream(const Event& ready, c10::Device device) {
  if (const auto stream = CurrentStream(device)) ready.Block(*stream);
}

void KeepForCurrentStream(const at::Tensor& tensor) {
  if (!tensor.defined() || !OnTenon(tensor) || tensor.is_sparse()) return;
  RecordStream(tensor.storage().data_ptr(), Stream::Current(tensor.device().index()));
}

std::shared_ptr<Event> MarkEnd(c10::Device device, const Transport& transport) {
  if (device.is_cpu()) return nullptr;
  if (const auto relay = CurrentStream(transport.device())) CurrentStream(device)->WaitFor(*relay);
  return MarkCurrentStream(device);
}

std::optional<TracedWork> Trace(const Job& job, const TraceOrigin& origin) {
  if (job.device.is_cpu()) return std::nullopt;
  return std::optional<TracedWork>(std::in_place, *CurrentStream(job.device), job.call.name,
                                   WorkKind::kCollective, &origin);
}

std::shared_ptr<void> TraceAside(const Job& job, const TraceOrigin& origin) {
  if (job.device.is_cpu() || origin.time == 0 ||
      StreamLease::Available(job.device.index()) < kSpareStreams) {
    return nullptr;
  }
  struct Aside {
    Aside(const Job& job, const TraceOrigin& origin)
        : lease(job.device.index()),
          work(lease.stream(), job.call.name, WorkKind::kCollective, &origin) {
      work.Detach();
    }

    StreamLease lease;
    TracedWork work;
  };
  return std::make_shared<Aside>(job, origin);
}

std::shared_ptr<Transport> OpenTransport(const std::shared_ptr<Transport>& transport,
                                         std::mutex& mutex, const Membership& group) {
  const std::scoped_lock lock(mutex);
  TORCH_CHECK_WITH(DistBackendError, transport, "Group ", group.name, " has been closed.");
  return transport;
}

}  // namespace tenon
