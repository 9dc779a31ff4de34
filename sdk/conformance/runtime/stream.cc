// Level 1: the order of streams and events, and use from many threads.
#include <chrono>
#include <numeric>

#include "sdk/conformance/check.h"

namespace tenon::conformance {
namespace {

constexpr int32_t kRounds = 4;

// A stream that is kept busy with large copies, and then writes a number to a cell. Whatever fails
// to wait for it finds the number before. It copies within the device, since a runtime may wait for
// the stream when it copies from ordinary host memory.
class Producer {
 public:
  explicit Producer(Session& session) : launch(session.NewLaunch()), session_(session) {
    std::vector<int32_t> numbers(kRounds + 1);
    std::iota(numbers.begin(), numbers.end(), 0);
    numbers_ = session.Upload(launch, numbers);
    cell = session.Upload<int32_t>(launch, {0});
    ballast_ = session.Allocate(2 * kBallast);
  }

  void WriteLate(int32_t number) {
    for (int i = 0; i < 24; ++i)
      session_.Copy(launch, Offset(ballast_, kBallast), ballast_, kBallast);
    session_.Copy(launch, cell, Offset(numbers_, number * sizeof(number)), sizeof(number));
  }

  const TenonLaunch launch;
  TenonBuffer cell;

 private:
  static constexpr uint64_t kBallast = 8 << 20;
  Session& session_;
  TenonBuffer numbers_, ballast_;
};

void Record(const Session& session, TenonEvent* event, const TenonLaunch& launch) {
  Require(session.runtime->event_record(session.context, event, launch.stream), "event_record");
}

void Follow(const Session& session, const TenonLaunch& launch, TenonEvent* event) {
  Require(session.runtime->stream_wait_event(session.context, launch.stream, event),
          "stream_wait_event");
}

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
    const Bytes data = Noise(priority, kSize);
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
             Record(session, event, producer.launch);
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
             Record(session, event, producer.launch);
             Follow(session, consumer, event);
           });
}

void EventsOrderDevices(Session& session) {
  Need(session.device_count > 1, "needs two devices");
  const TenonLaunch relay = session.NewLaunch(1);
  TenonEvent *there = session.NewEvent(), *back = session.NewEvent(false, 1);
  HandOver(session, "order was lost on the way through another device's stream",
           [&](const Producer& producer, const TenonLaunch& consumer) {
             Record(session, there, producer.launch);
             Follow(session, relay, there);
             Record(session, back, relay);
             Follow(session, consumer, back);
           });
}

void WaitsOutliveTheirEvent(Session& session) {
  const TenonLaunch idle = session.NewLaunch();
  HandOver(session, "recording an event again, or destroying it, ended an earlier wait on it",
           [&](const Producer& producer, const TenonLaunch& consumer) {
             TenonEvent* event = nullptr;
             Require(session.runtime->event_create(session.context, 0, 0, &event), "event_create");
             Record(session, event, producer.launch);
             Follow(session, consumer, event);
             Record(session, event, idle);
             Require(session.runtime->event_destroy(session.context, event), "event_destroy");
           });
}

void UnrecordedEventsAreDone(Session& session) {
  TenonEvent* event = session.NewEvent();
  const TenonLaunch launch = session.NewLaunch();
  Require(session.runtime->event_wait(session.context, event, 0), "event_wait with no record");
  Follow(session, launch, event);
  Require(session.Wait(launch), "stream_wait behind an event with no record");
}

void EventsMeasureTime(Session& session) {
  Need(session.runtime->event_elapsed != nullptr);
  const TenonLaunch launch = session.NewLaunch();
  TenonEvent *start = session.NewEvent(true), *end = session.NewEvent(true);
  const auto before = std::chrono::steady_clock::now();
  for (TenonEvent* event : {start, end}) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    Record(session, event, launch);
    Require(session.runtime->event_wait(session.context, event, TENON_FOREVER), "event_wait");
  }
  const std::chrono::duration<double, std::milli> whole = std::chrono::steady_clock::now() - before;
  double measured = 0;
  Require(session.runtime->event_elapsed(session.context, start, end, &measured), "event_elapsed");
  // A device has a clock of its own.
  Expect(9.9 <= measured && measured <= whole.count(), "event_elapsed gave ", measured,
         " ms for a span of between 10 and ", whole.count());
}

void OnThreads(const std::function<void(int)>& body) {
  const std::jthread threads[] = {std::jthread(body, 0), std::jthread(body, 1),
                                  std::jthread(body, 2), std::jthread(body, 3)};
}

void ThreadsShareAStream(Session& session) {
  const TenonLaunch shared = session.NewLaunch();
  OnThreads([&](int thread) {
    const TenonLaunch own = session.NewLaunch();
    TenonEvent* event = session.NewEvent();
    const TenonBuffer buffer = session.Allocate(4000);
    for (int round = 0; round < 50; ++round) {
      const Bytes data = Noise(thread * 100 + round, 4000);
      session.Copy(shared, buffer, HostBuffer(data.data()), data.size());
      Record(session, event, shared);
      Follow(session, own, event);
      ExpectBytes(session.Download<char>(own, buffer, data.size()), data,
                  "data that four threads hand over from one stream");
    }
  });
}

void ThreadsMakeHandles(Session& session) {
  OnThreads([&](int thread) {
    const int32_t device = thread % session.device_count;
    for (int round = 0; round < 8; ++round) {
      const TenonLaunch launch = session.NewLaunch(device);
      for (int i = 0; i < 8; ++i) {
        const Bytes data = Noise(thread * 100 + round * 8 + i, 1000 << i);
        const TenonBuffer buffer = session.Upload(launch, data);
        Record(session, session.NewEvent(false, device), launch);
        ExpectBytes(session.Download<char>(launch, buffer, data.size()), data,
                    "memory that four threads allocate and release");
        session.Release(buffer);
      }
    }
  });
}

}  // namespace

Checks StreamChecks() {
  return {
      {"stream.runs_in_order", RunsInOrder},
      {"stream.wait_covers_its_work", StreamWaitCoversWork},
      {"event.wait_covers_its_work", EventWaitCoversWork},
      {"event.orders_streams", EventsOrderStreams},
      {"event.orders_devices", EventsOrderDevices},
      {"event.waits_outlive_it", WaitsOutliveTheirEvent},
      {"event.unrecorded_is_done", UnrecordedEventsAreDone},
      {"event.measures_time", EventsMeasureTime},
      {"threads.share_a_stream", ThreadsShareAStream},
      {"threads.make_handles", ThreadsMakeHandles},
  };
}

}  // namespace tenon::conformance
