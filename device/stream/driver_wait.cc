// A wait that succeeds proves nothing by itself: another thread's may have taken the report a
// moment before, and be on its way to the late failures. So each call of the driver is listed while
// it lasts, and a thread that has seen work end first lets the calls finish that could hold a
// report.
#include "device/stream/driver_wait.h"

#include <condition_variable>
#include <utility>

#include "device/driver/errors.h"
#include "device/driver/interrupt.h"
#include "device/stream/spoiled_work.h"
#include "portable/runtime/faults.h"

namespace tenon {
namespace {

using std::chrono::nanoseconds;
using Lock = std::unique_lock<std::mutex>;

// A driver may hand out one failure at a time, or repeat one for ever.
constexpr int kMostReports = 8;

struct Question {
  uint64_t number;
  const Extent* blocks_on;  // Null for a poll, which returns at once.
  bool paused = false;      // The driver has called back, so it has nothing to report yet.
};

struct State {
  std::condition_variable answered;
  std::vector<Question*> open;  // By number.
  uint64_t asked = 0;
};

State& state = *new State;
thread_local Question* own_question = nullptr;

enum class Answer : uint8_t { kPending, kEnded, kFailed };

Answer Ask(Lock& lock, const Extent& extent, TenonStream* stream, nanoseconds timeout) {
  Question question{++state.asked, timeout.count() > 0 ? &extent : nullptr};
  state.open.push_back(&question);
  lock.unlock();
  const Driver& driver = *FindDriver();
  Question* const outer = std::exchange(own_question, &question);
  TenonStatus status =
      extent.event ? driver.runtime.event_wait(driver.context, extent.event.get(), timeout.count())
                   : driver.runtime.stream_wait(driver.context, stream, 0);
  own_question = outer;
  if (status == TENON_OK) status = portable::TakeFault(extent.stream->handle, extent.certain);
  std::exception_ptr error;
  try {
    if (status != TENON_PENDING) Check(status, "Waiting for the device");
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  lock.lock();
  std::erase(state.open, &question);
  state.answered.notify_all();
  if (!error) return status == TENON_OK ? Answer::kEnded : Answer::kPending;
  if (status == TENON_INTERRUPTED) {
    lock.unlock();  // Python's exceptions take the GIL when they end.
    std::rethrow_exception(error);
  }
  AddFailure(std::move(error), extent);
  return Answer::kFailed;
}

void AwaitOtherAnswers(Lock& lock) {
  const uint64_t last = state.asked;
  for (uint64_t number = 0;;) {
    const auto next = std::ranges::upper_bound(state.open, number, {}, &Question::number);
    if (next == state.open.end() || (*next)->number > last) return;
    number = (*next)->number;
    // A driver reports only once all that the wait covers has ended.
    if (const Extent* blocks_on = (*next)->blocks_on;
        blocks_on != nullptr && Ask(lock, Extent(*blocks_on), nullptr, {}) == Answer::kPending) {
      continue;
    }
    state.answered.wait(lock, [&] {
      const auto same = std::ranges::find(state.open, number, &Question::number);
      return same == state.open.end() || (*same)->paused;
    });
  }
}

bool AwaitExtent(Lock& lock, const Extent& extent, TenonStream* stream, nanoseconds timeout) {
  Answer answer = Ask(lock, extent, stream, timeout);
  if (answer == Answer::kPending) return false;
  for (int reports = 1; answer == Answer::kFailed && reports < kMostReports; ++reports) {
    answer = Ask(lock, extent, stream, {});
  }
  AwaitOtherAnswers(lock);
  History& history = *extent.stream;
  history.MarkChecked(extent);
  if (answer == Answer::kEnded && extent.version == history.own.version &&
      history.changes_under_way + history.records_under_way == 0) {
    history.idle = true;
  }
  return true;
}

bool Await(const Coverage& coverage, TenonStream* stream, nanoseconds timeout) {
  Lock lock(HistoryMutex());
  // The streams that it waited for are asked first, so that a failure is put down to its own.
  c10::SmallVector<const Extent*, 4> upstream;
  for (size_t i = 1; i < coverage.size(); ++i) {
    if (coverage[i].event && coverage[i].MayFail()) upstream.push_back(&coverage[i]);
  }
  if (!upstream.empty()) {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    std::ranges::sort(upstream, {}, &Extent::certain);
    for (const Extent* extent : upstream) {
      if (!AwaitExtent(lock, *extent, nullptr, timeout)) return false;
      timeout = std::max<nanoseconds>(deadline - std::chrono::steady_clock::now(), {});
    }
  }
  if (!AwaitExtent(lock, coverage[0], stream, timeout)) return false;
  for (size_t i = 1; i < coverage.size(); ++i) coverage[i].stream->MarkChecked(coverage[i]);
  return true;
}

void Pause(bool paused) {
  if (own_question == nullptr) return;
  const std::scoped_lock lock(HistoryMutex());
  own_question->paused = paused;
  state.answered.notify_all();
}

}  // namespace

bool AwaitEvent(const Coverage& coverage, nanoseconds timeout) {
  return Await(coverage, nullptr, std::max<nanoseconds>(timeout, {}));
}

bool PollStream(const Coverage& coverage, TenonStream* stream) {
  return Await(coverage, stream, {});
}

bool InterruptedInDriver() noexcept {
  // The check may need the GIL, which a thread that awaits this one's answer may hold.
  Pause(true);
  const bool interrupted = Interrupted();
  Pause(false);
  return interrupted;
}

}  // namespace tenon
