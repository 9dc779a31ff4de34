#include "portable/runtime/faults.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "drivers/common/error.h"
#include "portable/runtime/library.h"

namespace tenon::portable {
namespace {

using drivers::CheckCore;

// As `report` in dialect.cl writes it.
struct Record {
  int64_t ticket, kind, numbers[2];
};

struct Watch {
  TenonBuffer on_device, on_host;
  int64_t taken = 0;  // The ticket of the last fault that was.
};

using Kind = std::pair<TenonStatus, std::string>;

struct State {
  std::mutex mutex;
  std::map<TenonStream*, Watch> watches;
  std::map<Kind, int64_t> kinds;
};

State& state = *new State;
std::atomic<bool> any_watch = false;

Watch NewWatch(const TenonLaunch& launch) {
  const Host& host = TheHost();
  Watch watch{{sizeof(TenonBuffer), launch.device}, {sizeof(TenonBuffer), TENON_HOST_DEVICE}};
  CheckCore(host.runtime.allocate(host.context, launch.device, sizeof(Record),
                                  &watch.on_device.memory, &watch.on_device.address));
  // A copy to ordinary memory may make the host wait.
  if (host.runtime.allocate_pinned != nullptr) {
    CheckCore(host.runtime.allocate_pinned(host.context, sizeof(Record), &watch.on_host.address));
    *static_cast<Record*>(watch.on_host.address) = {};
  } else {
    watch.on_host.address = new Record{};
  }
  CheckCore(
      host.runtime.copy(host.context, &launch, &watch.on_device, &watch.on_host, sizeof(Record)));
  return watch;
}

}  // namespace

FaultSite NewFaultSite(const TenonLaunch& launch, TenonStatus status, std::string_view message) {
  Kind kind(status, std::string(launch.label).append(": ").append(message));
  std::unique_lock lock(state.mutex);
  if (!state.watches.contains(launch.stream)) {
    lock.unlock();  // The driver's calls may block.
    const Watch watch = NewWatch(launch);
    lock.lock();
    state.watches.emplace(launch.stream, watch);
    any_watch = true;
  }
  const Watch& watch = state.watches.at(launch.stream);
  return {watch.on_device.memory, static_cast<int64_t>(TheHost().next_ticket()), watch.taken,
          state.kinds.try_emplace(std::move(kind), state.kinds.size()).first->second};
}

void FetchFault(const TenonLaunch& launch) {
  std::unique_lock lock(state.mutex);
  const Watch watch = state.watches.at(launch.stream);
  lock.unlock();
  const Host& host = TheHost();
  CheckCore(
      host.runtime.copy(host.context, &launch, &watch.on_host, &watch.on_device, sizeof(Record)));
}

TenonStatus TakeFault(TenonStream* stream, uint64_t ticket) {
  if (!any_watch) return TENON_OK;
  const std::scoped_lock lock(state.mutex);
  const auto found = state.watches.find(stream);
  if (found == state.watches.end()) return TENON_OK;
  Watch& watch = found->second;
  // Later copies may be arriving. Once one holds a fault that is due, they all hold the same.
  const volatile Record& record = *static_cast<Record*>(watch.on_host.address);
  const int64_t when = record.ticket;
  if (when <= watch.taken || static_cast<uint64_t>(when) > ticket) return TENON_OK;
  watch.taken = when;
  const auto kind =
      std::ranges::find(state.kinds, int64_t{record.kind}, [](auto& each) { return each.second; });
  auto [status, message] =
      kind != state.kinds.end() ? kind->first : Kind(TENON_FAILED, "device memory was overwritten");
  for (const int64_t number : record.numbers) {
    const size_t place = message.find("{}");
    if (place != std::string::npos) message.replace(place, 2, std::to_string(number));
  }
  return TheHost().core->fail(status, "%s", message.c_str());
}

}  // namespace tenon::portable
