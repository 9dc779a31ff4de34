#include "drivers/host/runtime/stream.h"

#include <algorithm>

#include "drivers/host/runtime/context.h"
#include "drivers/host/runtime/runtime.h"

namespace tenon::host {

void Stream::DropSettled() {
  std::erase_if(pending_, [](const auto& completion) { return completion->Settled(); });
  idle_.store(pending_.empty(), std::memory_order_release);
}

Completions Stream::Pending() {
  if (idle()) return {};
  const std::lock_guard lock(mutex_);
  DropSettled();
  return pending_;
}

void Stream::Add(const Completions& completions) {
  if (completions.empty()) return;
  const std::lock_guard lock(mutex_);
  for (const auto& added : completions) {
    if (added->Settled()) continue;
    const auto same = std::ranges::find_if(
        pending_, [&](const auto& held) { return held->queue() == added->queue(); });
    if (same == pending_.end()) {
      pending_.push_back(added);
    } else if ((*same)->position() < added->position()) {
      *same = added;
    }
  }
  DropSettled();
}

bool Stream::Wait(const TenonCore* core, int64_t timeout_ns) {
  return WaitForAll(core, Pending(), timeout_ns);
}

void StreamCreate(TenonContext* context, int32_t device, int32_t, TenonStream** stream,
                  uintptr_t* native) {
  context->CheckDevice(device);
  *stream = new TenonStream;
  *native = reinterpret_cast<uintptr_t>(*stream);
}

void StreamDestroy(TenonContext*, TenonStream* stream) { delete stream; }

TenonStatus StreamWait(TenonContext* context, TenonStream* stream, int64_t timeout_ns) {
  return stream->idle() || stream->Wait(context->core, timeout_ns) ? TENON_OK : TENON_PENDING;
}

}  // namespace tenon::host
