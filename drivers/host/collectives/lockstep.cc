#include "drivers/host/collectives/lockstep.h"

#include <sched.h>

#include <cstddef>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace tenon::host {
namespace {

using drivers::Join;

static_assert(sizeof(Collective::Call) <= SharedMemory::kCallRecordBytes);
static_assert(std::has_unique_object_representations_v<CallName>);

std::string Describe(const Collective::Call& call, bool in_full) {
  const CallName& name = call.name;
  std::string title =
      Join(name.collective, " #", name.sequence, *name.detail ? " " : "", name.detail);
  if (!in_full) return title;
  return Join(title, " (operation ", call.kind, ", count ", call.count, ", dtype ", call.dtype,
              ", reduction ", call.reduction, ", root ", call.root,
              call.digest != 0 ? Join(", batch ", call.digest) : "", ")");
}

}  // namespace

void Lockstep::Begin(const Collective& collective, int32_t (*interrupted)()) {
  interrupted_ = interrupted;
  compared_ = false;
  Collective::Call call = collective.call;
  call.entries = collective.entries.data();
  call.first = collective.entries[0];
  std::memcpy(shared_.call_record(shared_.rank(), ++collectives_), &call, sizeof(call));
}

void Lockstep::Arrive() {
  // No rank can have finished this step yet, so one that has left did not do its part.
  if (shared_.departures() != 0) throw Error(*FirstAbsence());
  shared_.core(shared_.rank()).store(sched_getcpu(), std::memory_order_relaxed);
  shared_.arrivals(shared_.rank()) = ++steps_;
  if (AllArrived()) shared_.barrier_event().Notify();
}

void Lockstep::Await() {
  if (!AllArrived()) {
    const Clock::time_point start = Clock::now();
    AwaitPeers();
    waited_ += Clock::now() - start;
  }
  if (!std::exchange(compared_, true)) CompareCalls();
}

void Lockstep::AwaitPeers() {
  const Clock::time_point deadline = shared_.NextDeadline();
  const auto settled = [this] { return AllArrived() || shared_.departures() != 0; };
  for (auto spin = Spin();; spin = {}) {
    shared_.barrier_event().Wait(settled, spin);
    if (AllArrived()) return;
    const std::optional<Error> absence = FirstAbsence();
    // Looked at after the absence, since a rank may arrive, finish and leave at any moment.
    std::vector<int32_t> missing;
    for (int32_t rank = 0; rank < shared_.world(); ++rank) {
      if (shared_.arrivals(rank) < steps_) missing.push_back(rank);
    }
    if (missing.empty()) return;
    if (absence) throw Error(*absence);
    if (Clock::now() >= deadline) throw shared_.TimedOut(missing);
    if (interrupted_ && interrupted_()) throw Error(TENON_INTERRUPTED, "interrupted");
  }
}

std::chrono::nanoseconds Lockstep::Spin() const {
  for (int32_t rank = 0; rank < shared_.world(); ++rank) {
    // The awaited rank is probably waiting for this very core.
    if (shared_.arrivals(rank) < steps_ && shared_.core(rank) == shared_.core(shared_.rank())) {
      return {};
    }
  }
  return shared_.spin();
}

bool Lockstep::AllArrived() const {
  for (int32_t rank = 0; rank < shared_.world(); ++rank) {
    if (shared_.arrivals(rank) < steps_) return false;
  }
  return true;
}

std::optional<Error> Lockstep::FirstAbsence() const {
  for (int32_t rank = 0; rank < shared_.world(); ++rank) {
    if (std::optional<Error> absence = shared_.Absence(rank)) return absence;
  }
  return std::nullopt;
}

void Lockstep::CompareCalls() const {
  const Collective::Call& first = Posted(0);
  for (int32_t rank = 1; rank < shared_.world(); ++rank) {
    const Collective::Call& other = Posted(rank);
    if (std::memcmp(&first, &other, offsetof(Collective::Call, in_dtype)) == 0) continue;
    const bool look_alike = Describe(first, false) == Describe(other, false);
    throw Error(TENON_INVALID, "rank 0 called ", Describe(first, look_alike), ", but rank ", rank,
                " called ", Describe(other, look_alike), ". Every rank must make the same call.");
  }
}

const Collective::Call& Lockstep::Posted(int32_t rank) const {
  return *static_cast<const Collective::Call*>(shared_.call_record(rank, collectives_));
}

}  // namespace tenon::host
