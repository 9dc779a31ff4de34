#include "device/stream/history.h"

#include <c10/util/ScopeExit.h>

#include "device/stream/spoiled_work.h"

namespace tenon {
namespace {

std::mutex& mutex = *new std::mutex;
std::vector<History*>& histories = *new std::vector<History*>;

// Without `certainly`, `into` only may reach as far as `from` does.
void Merge(Coverage& into, const Coverage& from, bool certainly, const History* except = nullptr) {
  for (const Extent& extent : from) {
    if (extent.stream == except) continue;
    Extent* held = std::ranges::find(into, extent.stream, &Extent::stream);
    if (held == into.end()) held = &into.emplace_back(Extent{extent.stream});
    if (certainly && extent.certain >= held->certain) {
      held->certain = extent.certain;
      held->version = extent.version;
      held->event = extent.event;
    }
    if (extent.possible <= held->possible) continue;
    held->possible = extent.possible;
    held->of_communicator = extent.of_communicator;
    held->of_others = extent.of_others;
    held->communicator = extent.communicator;
  }
}

}  // namespace

std::mutex& HistoryMutex() { return mutex; }

History* History::Create(TenonStream* handle) {
  auto* history = new History;
  history->handle = handle;
  const std::scoped_lock lock(mutex);
  return histories.emplace_back(history);
}

const std::vector<History*>& History::All() { return histories; }

Coverage History::Snapshot() {
  const auto sound = [](const Extent& each) {
    return each.possible <= each.stream->checked && each.stream->failures == 0;
  };
  upstream.erase(std::remove_if(upstream.begin(), upstream.end(), sound), upstream.end());
  Coverage coverage;
  Extent& first = coverage.emplace_back(own);
  if (changes_under_way != 0) first.possible = first.of_others = NextTick();
  coverage.append(upstream.begin(), upstream.end());
  return coverage;
}

void History::MarkChecked(const Extent& extent) {
  checked = std::max(checked, extent.certain);
  std::erase_if(callers, [&](const auto& caller) { return caller.second <= checked; });
}

void History::BeginChange(const Coverage* awaited) {
  const uint64_t thread = Caller::Current().thread;
  const std::scoped_lock lock(mutex);
  idle = false;
  ++own.version;
  ++changes_under_way;
  if (awaited != nullptr) Merge(upstream, *awaited, /*certainly=*/false, this);
  // Until the change ends, no wait can have checked it.
  const auto known = std::ranges::find(callers, thread, &std::pair<uint64_t, Tick>::first);
  (known != callers.end() ? *known : callers.emplace_back(thread, 0)).second = UINT64_MAX;
  SpreadFailures(*this, thread, awaited);
}

void History::EndChange() {
  ++own.version;
  --changes_under_way;
  own.certain = own.possible = NextTick();
  if (changes_under_way != 0) return;
  for (auto& caller : callers) caller.second = std::min(caller.second, own.certain);
}

void History::EndLaunch(const void* communicator) {
  const std::scoped_lock lock(mutex);
  EndChange();
  if (communicator == nullptr) {
    own.of_others = own.certain;
    return;
  }
  if (std::exchange(own.communicator, communicator) != communicator) {
    own.of_others = std::max(own.of_others, own.of_communicator);
  }
  own.of_communicator = own.certain;
}

void History::EndWait(const Coverage& awaited) {
  const std::scoped_lock lock(mutex);
  Merge(upstream, awaited, /*certainly=*/true, this);
  EndChange();
}

Coverage History::Record(std::shared_ptr<TenonEvent> event, c10::function_ref<void()> record) {
  std::unique_lock lock(mutex);
  Coverage coverage = Snapshot();
  idle = false;
  ++records_under_way;
  {
    lock.unlock();
    const auto relock = c10::make_scope_exit([&] {
      lock.lock();
      --records_under_way;
    });
    record();
  }
  coverage[0].event = std::move(event);
  if (own.version++ == coverage[0].version) {
    coverage[0].version = own.version;
  } else {
    Merge(coverage, Snapshot(), /*certainly=*/false);
  }
  return coverage;
}

}  // namespace tenon
