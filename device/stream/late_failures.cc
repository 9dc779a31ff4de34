#include "device/stream/late_failures.h"

#include <list>
#include <map>
#include <set>
#include <utility>

#include "device/driver/loader.h"
#include "device/stream/spoiled_work.h"

namespace tenon {
namespace {

constexpr Tick kNever = UINT64_MAX;
constexpr size_t kMostKept = 64;

// For each stream, the time after which its work is meant.
using Onsets = std::map<const History*, Tick>;

bool Reaches(const Extent& extent, const Onsets& onsets) {
  const auto onset = onsets.find(extent.stream);
  return onset != onsets.end() && extent.possible > onset->second;
}

Tick NewestWork(const Coverage& coverage) {
  Tick newest = 0;
  for (const Extent& extent : coverage) newest = std::max(newest, extent.possible);
  return newest;
}

struct Failure {
  bool Spoils(const Coverage& coverage) const {
    return std::ranges::any_of(coverage,
                               [&](const Extent& each) { return Reaches(each, spoiled); });
  }

  // Adds the stream's unchecked work, if it is behind the failure.
  bool SpreadTo(History& stream) {
    if (spoiled.contains(&stream)) return true;
    if (!Spoils(stream.upstream)) return false;
    spoiled.emplace(&stream, stream.checked);
    ++stream.failures;
    return true;
  }

  // `newest` is the time of the newest work that the wait is for.
  bool IsOwed(Caller caller, const Coverage& coverage, Tick newest) const {
    const auto when = told.find(caller.thread);
    if (when != told.end() && when->second <= caller.asked) return false;
    if (readers.contains(caller.thread)) return true;
    // Work that never reached a stream cannot be an input without a wait() that raises.
    const bool covered = spoiled.empty() ? !InBackground() : Spoils(coverage);
    return covered && (raised > std::min(caller.asked, newest) || callers.contains(caller.thread));
  }

  void Tell(uint64_t thread) {
    raised = std::min(raised, told.try_emplace(thread, NextTick()).first->second);
  }

  bool AllWereTold() const {
    const auto was_told = [&](uint64_t thread) { return told.contains(thread); };
    return raised != kNever && std::ranges::all_of(callers, was_told) &&
           std::ranges::all_of(readers, was_told);
  }

  std::exception_ptr error;
  Onsets origins;  // Where it may have arisen.
  Onsets spoiled;  // Those, and the streams that waited for them.
  std::set<uint64_t> callers, readers;
  std::map<uint64_t, Tick> told;
  Tick raised = kNever;
};

// From the oldest.
std::list<Failure>& failures = *new std::list<Failure>;

// A lasting fault is reported to every poll, so a failure that nobody has seen takes in the next of
// its stream. When too many are kept, it takes in any.
Failure& FailureFor(std::exception_ptr error, const History* stream) {
  if (failures.size() >= kMostKept) {
    auto old = std::ranges::find_if(failures, &Failure::AllWereTold);
    if (old == failures.end() && failures.size() >= 16 * kMostKept) {
      old = std::ranges::find_if(failures, [](auto& each) { return each.raised != kNever; });
    }
    if (old != failures.end()) failures.erase(old);
  }
  ++failures_found;
  for (Failure& failure : failures) {
    if (stream == nullptr || failure.raised != kNever || failure.origins.empty()) continue;
    if (failure.origins.contains(stream) || failures.size() >= kMostKept) return failure;
  }
  return failures.emplace_back(std::move(error));
}

}  // namespace

bool CallerMayBeOwedSlow() {
  if (InBadFork()) return false;
  if (InBackground()) return true;
  thread_local std::pair<uint64_t, uint64_t> told_of_all;
  const std::pair now(Caller::Current().thread, failures_found.load());
  if (told_of_all == now) return false;
  const std::scoped_lock lock(HistoryMutex());
  const auto told = [&](const Failure& failure) { return failure.told.contains(now.first); };
  if (!std::ranges::all_of(failures, told)) return true;
  told_of_all = now;
  return false;
}

void AddFailure(std::exception_ptr error, const Extent& extent) {
  Failure& failure = FailureFor(std::move(error), extent.stream);
  const auto add = [&](History* stream, Tick onset) {
    failure.origins.emplace(stream, onset);
    if (failure.spoiled.emplace(stream, onset).second) ++stream->failures;
  };
  add(extent.stream, std::min(extent.stream->checked, extent.possible - 1));
  for (const Extent& before : extent.stream->upstream) {
    if (before.MayFail()) add(before.stream, before.stream->checked);
  }
  for (History* stream : History::All()) {
    if (!failure.SpreadTo(*stream)) continue;
    for (const auto& caller : stream->callers) failure.callers.insert(caller.first);
  }
}

void AddFailure(std::exception_ptr source, uint64_t thread) {
  const std::scoped_lock lock(HistoryMutex());
  const auto known = std::ranges::find(failures, source, &Failure::error);
  (known != failures.end() ? *known : FailureFor(std::move(source), nullptr))
      .callers.insert(thread);
}

void SpreadFailures(History& stream, uint64_t thread, const Coverage* awaited) {
  for (Failure& failure : failures) {
    if (failure.raised == kNever) {
      if (failure.SpreadTo(stream)) failure.callers.insert(thread);
    } else if (awaited && failure.Spoils(*awaited) && NewestWork(*awaited) < failure.raised) {
      failure.readers.insert(thread);
    }
  }
}

bool AdoptFailures(const History& stream, Tick filled) {
  bool any = false;
  for (Failure& failure : failures) {
    const auto onset = failure.spoiled.find(&stream);
    if (onset != failure.spoiled.end() && onset->second <= filled && filled < failure.raised) {
      failure.readers.insert(Caller::Current().thread);
      any = true;
    }
  }
  return any;
}

bool IsSpoiled(const Coverage& coverage) {
  return std::ranges::any_of(failures, [&](const Failure& each) { return each.Spoils(coverage); });
}

std::exception_ptr FindFailure(const Coverage& coverage, Caller caller) {
  for (const Failure& failure : failures) {
    if (!failure.spoiled.empty() && failure.IsOwed(caller, coverage, kNever)) return failure.error;
  }
  return nullptr;
}

std::exception_ptr TakeFailure(const Coverage& coverage, Caller caller, Wait wait) {
  const Tick newest = wait == Wait::kExplicit ? NewestWork(coverage) : kNever;
  std::exception_ptr first;
  for (Failure& failure : failures) {
    if (!failure.IsOwed(caller, coverage, newest)) continue;
    if (!first) first = failure.error;
    if (!InBackground()) failure.Tell(caller.thread);
  }
  return first;
}

void AcknowledgeFailure(const std::exception_ptr& source) {
  const std::scoped_lock lock(HistoryMutex());
  for (Failure& failure : failures) {
    if (failure.error == source) failure.Tell(Caller::Current().thread);
  }
}

void AcknowledgeOwnFailures() {
  const uint64_t thread = Caller::Current().thread;
  const std::scoped_lock lock(HistoryMutex());
  for (Failure& each : failures) {
    if (each.spoiled.empty() || each.callers.contains(thread) || each.readers.contains(thread)) {
      each.Tell(thread);
    }
  }
}

void AcknowledgeFailures(const Extent& extent) {
  for (Failure& failure : failures) {
    if (Reaches(extent, failure.origins)) failure.Tell(Caller::Current().thread);
  }
}

void ForgetFailures(const Extent& extent) {
  failures.remove_if([&](Failure& failure) {
    if (!Reaches(extent, failure.origins)) return false;
    failure.origins.erase(extent.stream);
    return failure.origins.empty();
  });
}

}  // namespace tenon
