// How a failure reaches the core: at once through Guard, or late through a wait.
#include <atomic>
#include <latch>
#include <string>
#include <thread>

#include "drivers/common/late_failures.h"
#include "tests/drivers/helpers.h"

namespace tenon::testing {
namespace {

using drivers::Coverage, drivers::Error, drivers::FailureLog;

// The message of what Report throws, or nothing.
template <typename Waitable, typename... Ticket>
std::string Reported(Waitable& waitable, Ticket... ticket) {
  try {
    waitable.Report(ticket...);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

Error Failure(const char* message) { return Error(TENON_BAD_INDEX, message); }

TEST(FailureLog, ReportsTheEarliestThatAWaitCoversAndDropsTheOthers) {
  FailureLog log;
  log.Post(5, Failure("beyond"));
  log.Post(3, Failure("second"));
  log.Post(2, Failure("first"));
  log.Post(2, Failure("the same work again"));
  EXPECT_EQ(Reported(log, 1), "");
  EXPECT_EQ(Reported(log, 4), "first");
  EXPECT_EQ(Reported(log, 4), "");
  EXPECT_EQ(Reported(log, 5), "beyond");
}

TEST(FailureLog, InheritsOnlyWhatItWaitedFor) {
  FailureLog producer, consumer, third;
  producer.Post(1, Failure("before the event"));
  producer.Post(2, Failure("after the event"));
  consumer.Inherit(7, producer, 1);
  third.Inherit(1, consumer, 7);
  EXPECT_EQ(Reported(consumer, 6), "");
  EXPECT_EQ(Reported(third, 1), "before the event");
  EXPECT_EQ(Reported(consumer, 9), "");
  EXPECT_EQ(Reported(producer, 2), "after the event");
}

TEST(FailureLog, StaysSmallWhenStreamsKeepWaitingForEachOther) {
  FailureLog a, b;
  a.Post(1, Failure("once"));
  for (uint64_t ticket = 2; ticket < 200; ++ticket) {  // Copies would more than double each time.
    b.Inherit(ticket, a, ticket - 1);
    a.Inherit(ticket, b, ticket);
  }
  EXPECT_EQ(Reported(b, 200), "once");
  EXPECT_EQ(Reported(a, 200), "");
}

TEST(FailureLog, ReportsToOneOfSeveralThreads) {
  std::vector<FailureLog> logs(4);
  logs[0].Post(1, Failure("shared"));
  std::atomic<int> reports = 0;
  std::latch start(logs.size());
  std::vector<std::jthread> threads(logs.size());
  for (size_t i = 0; i < logs.size(); ++i) {
    threads[i] = std::jthread([&, i] {
      start.arrive_and_wait();
      if (i != 0) logs[i].Inherit(1, logs[0], 1);
      reports += Reported(logs[i], 1) == "shared";
    });
  }
  threads.clear();
  EXPECT_EQ(reports, 1);
}

TEST(Coverage, FollowsEventsFromStreamToStream) {
  const auto log = std::make_shared<FailureLog>();
  Coverage<> producer, consumer;
  producer.Extend(log);
  const Coverage<> early = producer;
  const uint64_t covered = producer.Extend(log);
  consumer.Merge(producer);
  consumer.Merge(early);
  // Both are posted after the events were recorded, as real failures are.
  log->Post(producer.Extend(log), Failure("later"));
  log->Post(covered, Failure("covered"));
  EXPECT_EQ(Reported(early), "");
  EXPECT_EQ(Reported(consumer), "covered");
  EXPECT_EQ(Reported(consumer), "");
  EXPECT_EQ(Reported(producer), "later");
}

TEST(Coverage, ReportsEachStreamsFailureInTurn) {
  Coverage<> both;
  for (const char* message : {"a", "b"}) {
    const auto log = std::make_shared<FailureLog>();
    Coverage<> stream;
    log->Post(stream.Extend(log), Failure(message));
    both.Merge(stream);
  }
  std::string reports = Reported(both);
  reports += Reported(both);
  EXPECT_TRUE(reports == "ab" || reports == "ba") << reports;
  EXPECT_EQ(Reported(both), "");
}

struct Context {
  const TenonCore* core = FakeCore();
};

TenonStatus Return(Context*, TenonStatus status) { return status; }

template <typename Exception>
void Throw(Context*, const Exception* exception) {
  throw Exception(*exception);
}

template <typename Exception>
TenonStatus StatusOf(const Exception& exception) {
  Context context;
  return drivers::Guard<Throw<Exception>>(&context, &exception);
}

TEST(Guard, TurnsEveryOutcomeIntoAStatus) {
  Context context;
  TenonStatus (*const entry)(Context*, TenonStatus) = drivers::Guard<Return>;
  EXPECT_EQ(entry(&context, TENON_DECLINED), TENON_DECLINED);
  EXPECT_TRUE(Fails(StatusOf(Error(TENON_INVALID, "rank ", 3)), TENON_INVALID, {"rank 3"}));
  EXPECT_TRUE(Fails(StatusOf(std::bad_alloc()), TENON_OUT_OF_MEMORY, {"host memory"}));
  EXPECT_TRUE(Fails(StatusOf(std::runtime_error("100%s")), TENON_FAILED, {"100%s"}));
  // The core has recorded the reason for its own failure, so the last message stays.
  EXPECT_TRUE(Fails(StatusOf(drivers::CoreFailure{TENON_TIMED_OUT}), TENON_TIMED_OUT, {"100%s"}));
}

}  // namespace
}  // namespace tenon::testing
