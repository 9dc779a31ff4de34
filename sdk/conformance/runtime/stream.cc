// The order that streams and events give to work.
#include <chrono>
#include <numeric>

#include "sdk/conformance/runtime/filler.h"
#include "sdk/conformance/suites.h"

namespace tenon::conformance {
namespace {

constexpr int32_t kRounds = 4;

// A stream that is kept busy, and then writes a number to a cell. Whatever fails to wait for it
// finds the number before.
class Producer {
 public:
  explicit Producer(Session& session)
      : launch(session.NewLaunch()), session_(session), filler_(session, launch) {
    std::vector<int32_t> numbers(kRounds + 1);
    std::iota(numbers.begin(), numbers.end(), 0);
    numbers_ = session.Upload(launch, numbers);
    cell = session.Upload<int32_t>(launch, {0});
  }

  void WriteLate(int32_t number) {
    filler_.Queue();
    session_.Copy(launch, cell, Offset(numbers_, number * sizeof(number)), sizeof(number));
  }

  const TenonLaunch launch;
  TenonBuffer cell;

 private:
  Session& session_;
  const Filler filler_;
  TenonBuffer numbers_;
};

using Handover = std::function<void(const Producer&, const TenonLaunch& consumer)>;

// `handover` must make later work on a second stream see what the producer has queued.
void HandOver(Session& session, const char* complaint, const Handover& handover) {
  Producer producer(session);
  const TenonLaunch consumer = session.NewLaunch();
  for (int32_t round = 1; round <= kRounds; ++round) {
    producer.WriteLate(round);
    handover(producer, consumer);
    Expect(session.Download<int32_t>(consumer, producer.cell, 1)[0] == round, complaint);
  }
}

void WaitWith(int64_t timeout_ns, const std::function<TenonStatus(int64_t)>& wait) {
  TenonStatus status = wait(timeout_ns);
  for (; status == TENON_PENDING && timeout_ns != TENON_FOREVER; status = wait(timeout_ns)) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  Require(status, Join("a wait with timeout ", timeout_ns));
}

constexpr int64_t kTimeouts[] = {TENON_FOREVER, 0, 100'000, INT64_MAX};

void RunsInOrder(Session& session) {
  for (int32_t priority : {0, session.Info().highest_priority}) {
    const TenonLaunch launch = session.NewLaunch(0, priority);
    constexpr size_t kLinks = 64, kSize = 40'000;
    const TenonBuffer chain = session.Upload(launch, Bytes(kLinks * kSize));
    const Bytes data = RandomBytes(priority, kSize);
    session.Copy(launch, chain, HostBuffer(data.data()), kSize);
    for (size_t i = 1; i < kLinks; ++i) {
      session.Copy(launch, Offset(chain, i * kSize), Offset(chain, (i - 1) * kSize), kSize);
    }
    ExpectBytes(session.Download<char>(launch, Offset(chain, (kLinks - 1) * kSize), kSize), data,
                "a chain of copies on one stream");
  }
}

void StreamWaitCoversWork(Session& session) {
  const int64_t* timeout = kTimeouts;
  HandOver(session, "stream_wait gave TENON_OK before the stream's work was done",
           [&](const Producer& producer, const TenonLaunch&) {
             WaitWith(*timeout++, [&](int64_t ns) { return session.Wait(producer.launch, ns); });
           });
}

void EventWaitCoversWork(Session& session) {
  const int64_t* timeout = kTimeouts;
  TenonEvent* event = session.NewEvent();
  HandOver(session, "event_wait gave TENON_OK before the recorded work was done",
           [&](const Producer& producer, const TenonLaunch&) {
             session.Record(event, producer.launch);
             WaitWith(*timeout++, [&](int64_t ns) {
               return session.runtime->event_wait(session.context, event, ns);
             });
           });
}
static_assert(std::size(kTimeouts) == kRounds);

void EventsOrderStreams(Session& session) {
  TenonEvent* event = session.NewEvent();
  HandOver(session, "a stream ran ahead of the event that stream_wait_event gave it",
           [&](const Producer& producer, const TenonLaunch& consumer) {
             session.Record(event, producer.launch);
             session.QueueWait(consumer, event);
           });
}

void EventsOrderDevices(Session& session) {
  Need(session.device_count > 1, "needs two devices");
  const TenonLaunch relay = session.NewLaunch(1);
  TenonEvent *there = session.NewEvent(), *back = session.NewEvent(false, 1);
  HandOver(session, "order was lost on the way through another device's stream",
           [&](const Producer& producer, const TenonLaunch& consumer) {
             session.Record(there, producer.launch);
             session.QueueWait(relay, there);
             session.Record(back, relay);
             session.QueueWait(consumer, back);
           });
}

void WaitsOutliveTheirEvent(Session& session) {
  const TenonLaunch idle = session.NewLaunch();
  HandOver(session, "recording an event again, or destroying it, ended an earlier wait on it",
           [&](const Producer& producer, const TenonLaunch& consumer) {
             TenonEvent* event = nullptr;
             Require(session.runtime->event_create(session.context, 0, 0, &event), "event_create");
             session.Record(event, producer.launch);
             session.QueueWait(consumer, event);
             session.Record(event, idle);
             Require(session.runtime->event_destroy(session.context, event), "event_destroy");
           });
}

// A call has waited if it took longer than queueing the work did, and the work was done after it.
// Losing the processor looks the same, so only a call that does so every time fails.
void CallsDoNotWait(Session& session) {
  constexpr int kAttempts = 8;
  const TenonLaunch launch = session.NewLaunch(), other = session.NewLaunch();
  const Filler filler(session, launch);
  TenonEvent* event = session.NewEvent();
  const auto poll_stream = [&] { return session.Wait(launch, 0); };
  const auto poll_event = [&] { return session.runtime->event_wait(session.context, event, 0); };
  const struct {
    const char *rule, *name;
    std::function<void()> call;
  } calls[] = {{"event.never_waits", "event_record", [&] { session.Record(event, launch); }},
               {"event.never_waits", "stream_wait_event", [&] { session.QueueWait(other, event); }},
               {"wait.poll", "event_wait with timeout 0", poll_event},
               {"wait.poll", "stream_wait with timeout 0", poll_stream}};
  // Once a call has waited, those after it have nothing to wait for. So they are judged in turn.
  size_t cleared = 0;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    auto start = Clock::now();
    filler.Queue();
    const double limit = std::max(SecondsSince(start), 0.002);
    size_t prompt = 0;
    for (; prompt < std::size(calls); ++prompt) {
      start = Clock::now();
      calls[prompt].call();
      if (SecondsSince(start) > limit && poll_stream() != TENON_PENDING) break;
    }
    Require(session.Wait(launch), "stream_wait");
    if (prompt == std::size(calls)) return;
    if (prompt > cleared) cleared = prompt, attempt = 0;
  }
  Breach(calls[cleared].rule, Join(calls[cleared].name, " waited for the stream's work"));
}

void UnrecordedEventsAreDone(Session& session) {
  TenonEvent* event = session.NewEvent();
  const TenonLaunch launch = session.NewLaunch();
  Require(session.runtime->event_wait(session.context, event, 0), "event_wait with no record");
  session.QueueWait(launch, event);
  Require(session.Wait(launch), "stream_wait behind an event with no record");
}

void EventsMeasureTime(Session& session) {
  Need(session.runtime->event_elapsed != nullptr);
  const TenonLaunch launch = session.NewLaunch();
  TenonEvent *start = session.NewEvent(true), *end = session.NewEvent(true);
  const auto before = std::chrono::steady_clock::now();
  for (TenonEvent* event : {start, end}) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    session.Record(event, launch);
    Require(session.runtime->event_wait(session.context, event, TENON_FOREVER), "event_wait");
  }
  const std::chrono::duration<double, std::milli> whole = std::chrono::steady_clock::now() - before;
  double measured = 0;
  Require(session.runtime->event_elapsed(session.context, start, end, &measured), "event_elapsed");
  // A device has a clock of its own.
  Expect(9.9 <= measured && measured <= whole.count(), "event_elapsed gave ", measured,
         " ms for a span of between 10 and ", whole.count());
}

}  // namespace

Checks StreamChecks() {
  return {
      {"stream.runs_in_order", RunsInOrder},
      {"stream.wait_covers_its_work", StreamWaitCoversWork},
      {"stream.calls_do_not_wait", CallsDoNotWait},
      {"event.wait_covers_its_work", EventWaitCoversWork},
      {"event.orders_streams", EventsOrderStreams},
      {"event.orders_devices", EventsOrderDevices},
      {"event.waits_outlive_it", WaitsOutliveTheirEvent},
      {"event.unrecorded_is_done", UnrecordedEventsAreDone},
      {"event.measures_time", EventsMeasureTime},
  };
}

}  // namespace tenon::conformance
