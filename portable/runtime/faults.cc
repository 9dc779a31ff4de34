#include "portable/runtime/faults.h"

#include <algorithm>
#include <atomic>
#include <deque>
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

// As `report` in dialect.cl writes it. No two calls have one stamp, so it is never cleared.
struct Record {
  int64_t stamp, kind, numbers[2];
};
constexpr int64_t kOnItsWay = -1;  // The stamp of a copy that has not arrived.
constexpr size_t kPageRecords = 512;

struct Place {
  TenonBuffer on_device, on_host;

  volatile Record& copy() const { return *static_cast<Record*>(on_host.address); }
};

}  // namespace

struct Faults::Claim {
  Place place;
  int64_t stamp;
  uint64_t fetched = 0;  // A ticket from after its copy was queued.
  std::vector<std::pair<TenonStatus, std::string>> kinds;
};

namespace {

using Claim = Faults::Claim;

struct Watch {
  void FreeOldest() {
    free.push_back(unseen.front()->place);
    unseen.pop_front();
  }

  // Bounds the records of a stream that nobody waits for. A copy is whole once a much later one has
  // begun to arrive.
  void FreeThoseKnownSound() {
    while (unseen.size() > kPageRecords / 2 &&
           unseen[kPageRecords / 2]->place.copy().stamp != kOnItsWay) {
      const int64_t stamp = unseen.front()->place.copy().stamp;
      if (stamp == kOnItsWay || stamp == unseen.front()->stamp) return;
      FreeOldest();
    }
  }

  std::vector<Place> free;
  std::deque<std::unique_ptr<Claim>> unseen;  // By `fetched`.
};

struct State {
  std::mutex mutex;  // Never held in a call of the driver, which may block.
  std::map<TenonStream*, Watch> watches;
};

State& state = *new State;
std::atomic<bool> any_watch = false;

std::vector<Place> NewPage(const TenonLaunch& launch) {
  const Host& host = TheHost();
  constexpr size_t kBytes = kPageRecords * sizeof(Record);
  TenonBuffer page{sizeof(TenonBuffer), launch.device};
  TenonBuffer zeros{sizeof(TenonBuffer), TENON_HOST_DEVICE};
  CheckCore(
      host.runtime.allocate(host.context, launch.device, kBytes, &page.memory, &page.address));
  // A copy to ordinary memory may make the host wait.
  if (host.runtime.allocate_pinned != nullptr) {
    CheckCore(host.runtime.allocate_pinned(host.context, 2 * kBytes, &zeros.address));
  } else {
    zeros.address = new Record[2 * kPageRecords];
  }
  Record* copies = std::fill_n(static_cast<Record*>(zeros.address), kPageRecords, Record{});
  CheckCore(host.runtime.copy(host.context, &launch, &page, &zeros, kBytes));
  std::vector<Place> places(kPageRecords, {page, zeros});
  for (size_t i = 0; i < kPageRecords; ++i) {
    places[i].on_device.offset = i * sizeof(Record);
    if (page.address != nullptr)
      places[i].on_device.address = static_cast<Record*>(page.address) + i;
    places[i].on_host.address = copies + i;
  }
  return places;
}

Place TakePlace(const TenonLaunch& launch) {
  std::unique_lock lock(state.mutex);
  any_watch = true;
  Watch& watch = state.watches[launch.stream];
  watch.FreeThoseKnownSound();
  if (watch.free.empty()) {
    lock.unlock();
    const std::vector<Place> page = NewPage(launch);
    lock.lock();
    watch.free.insert(watch.free.end(), page.begin(), page.end());
  }
  const Place place = watch.free.back();
  watch.free.pop_back();
  return place;
}

TenonStatus Fail(const Claim& claim) {
  const volatile Record& record = claim.place.copy();
  const auto kind = static_cast<size_t>(record.kind);
  const TenonCore& core = *TheHost().core;
  if (kind >= claim.kinds.size()) return core.fail(TENON_FAILED, "device memory was overwritten");
  auto [status, message] = claim.kinds[kind];
  for (const int64_t number : record.numbers) {
    const size_t place = message.find("{}");
    if (place != std::string::npos) message.replace(place, 2, std::to_string(number));
  }
  return core.fail(status, "%s", message.c_str());
}

}  // namespace

Faults::Faults(const TenonLaunch& launch) : launch_(launch) {}

Faults::~Faults() {
  if (claim_ == nullptr) return;
  const std::scoped_lock lock(state.mutex);
  state.watches[launch_.stream].free.push_back(claim_->place);
}

FaultSite Faults::NewSite(TenonStatus status, std::string_view message) {
  if (claim_ == nullptr) {
    claim_ = std::make_unique<Claim>(TakePlace(launch_), int64_t(TheHost().next_ticket()));
  }
  claim_->kinds.emplace_back(status, std::string(launch_.label).append(": ").append(message));
  const TenonBuffer& record = claim_->place.on_device;
  return {record.memory, int64_t(record.offset), claim_->stamp, std::ssize(claim_->kinds) - 1};
}

void Faults::Fetch() {
  if (claim_ == nullptr) return;
  const Host& host = TheHost();
  const Place& place = claim_->place;
  place.copy().stamp = kOnItsWay;
  CheckCore(
      host.runtime.copy(host.context, &launch_, &place.on_host, &place.on_device, sizeof(Record)));
  const std::scoped_lock lock(state.mutex);
  claim_->fetched = host.next_ticket();
  state.watches[launch_.stream].unseen.push_back(std::move(claim_));
}

TenonStatus TakeFault(TenonStream* stream, uint64_t ticket) {
  if (!any_watch) return TENON_OK;
  const std::scoped_lock lock(state.mutex);
  const auto found = state.watches.find(stream);
  if (found == state.watches.end()) return TENON_OK;
  TenonStatus status = TENON_OK;
  for (Watch& watch = found->second; !watch.unseen.empty(); watch.FreeOldest()) {
    const Claim& claim = *watch.unseen.front();
    if (claim.fetched > ticket) break;
    if (status == TENON_OK && claim.place.copy().stamp == claim.stamp) status = Fail(claim);
  }
  return status;
}

}  // namespace tenon::portable
