// Collectives that cannot finish: calls that differ, aborts, interrupts and timeouts.
#include <chrono>
#include <thread>

#include "sdk/conformance/collectives/peer.h"
#include "sdk/conformance/suites.h"
#include "sdk/extensions.h"
#include "tenon/ext/split.h"

namespace tenon::conformance {
namespace {

void RefusesDifferentCalls(Peer& peer) {
  Need(peer.features & TENON_CHECKS_CALLS);
  Request sum = peer.Sum(1);
  sum.detail = peer.rank == 0 ? "of one thing" : "of another";
  ExpectAnyFailure([&] { return peer.Run(sum); }, "a call that differs between the ranks");
}

void AbortEndsStuckWork(Peer& peer) {
  if (peer.rank != 0) return;
  const TenonCollectives& table = *peer.driver.collectives;
  const Request sum = peer.Sum(1);
  Require(table.query(peer.driver.context, peer.comm), "query on a healthy group");
  std::jthread watchdog([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    Require(table.abort(peer.driver.context, peer.comm, "enough"), "abort");
  });
  const auto start = std::chrono::steady_clock::now();
  ExpectAnyFailure([&] { return peer.Run(sum); }, "an aborted collective that no peer joined");
  Expect(std::chrono::steady_clock::now() - start < std::chrono::nanoseconds(kPatienceNs),
         "the group's timeout ended the call, and abort did not");
  watchdog.join();
  const Under asking("collective.query");
  ExpectAnyFailure([&] { return table.query(peer.driver.context, peer.comm); },
                   "query after abort");
  const Under later("collective.stays_failed");
  ExpectAnyFailure([&] { return peer.Run(sum); }, "a collective after abort");
}

void AbortEndsASplit(Peer& peer) {
  Need(FindExtension<TenonSplits>(ExtensionsOf(peer.session.tables), TENON_EXT_SPLIT).has_value());
  if (peer.rank != 0) return;
  const std::jthread watchdog([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    Require(peer.driver.collectives->abort(peer.driver.context, peer.comm, "enough"), "abort");
  });
  const auto start = Clock::now();
  // A group of one need not wait for the other rank, so the split may also succeed.
  const Rank alone(peer, 0, peer.session.stores[1], 0, 1);
  Expect(Clock::now() - start < std::chrono::nanoseconds(kPatienceNs),
         "the group's timeout ended the split, and abort did not");
}

void FailureReachesAnEvent(Peer& peer) {
  if (peer.rank != 0) return;
  Driver& driver = peer.driver;
  const Request sum = peer.Sum(1);
  TenonEvent* event = driver.NewEvent(false, peer.launch.device);
  peer.may_block = false;
  Require(peer.Start(sum), "all_reduce");
  driver.Record(event, peer.launch);
  Require(driver.collectives->abort(driver.context, peer.comm, "enough"), "abort");
  ExpectAnyFailure([&] { return driver.runtime->event_wait(driver.context, event, TENON_FOREVER); },
                   "event_wait behind an aborted collective");
}

// As in Tenon, only the thread that makes the call learns of Ctrl-C.
void InterruptOneThread(const TenonDriver&, TenonCore& core) {
  static const std::thread::id caller = std::this_thread::get_id();
  core.interrupted = []() -> int32_t {
    return interrupt_requested && std::this_thread::get_id() == caller;
  };
}

void InterruptEndsABlockingCall(Peer& peer) {
  if (peer.rank != 0) return;
  const Request sum = peer.Sum(1);
  const auto start = std::chrono::steady_clock::now();
  interrupt_requested = true;
  const TenonStatus status = peer.Start(sum);
  interrupt_requested = false;
  Expect((status == TENON_OK || status == TENON_INTERRUPTED) &&
             std::chrono::steady_clock::now() - start < std::chrono::nanoseconds(kPatienceNs),
         "a call that waited for its peers did not poll core->interrupted()");
  Require(peer.driver.collectives->abort(peer.driver.context, peer.comm, "enough"), "abort");
  peer.driver.Wait(peer.launch);
}

// Each rank waits in vain in a group of its own: one in the call if it likes, and one after it.
void TimesOut(Session& session) {
  Need(session.collectives->create != nullptr);
  // Long enough for the rendezvous, which it bounds too.
  Peer peer(session, 0, kPatienceNs / 5), twin(session, 1, kPatienceNs / 5);
  if (peer.rank == 0) {
    ExpectAnyFailure([&] { return peer.Run(peer.Sum(1)); }, "a collective that no peer joined");
  } else {
    TenonLaunch launch = twin.launch;
    launch.label = "the_collective's_label";
    twin.may_block = false;
    Require(twin.Start(twin.Sum(1), &launch), "all_reduce");
    ExpectAnyFailure([&] { return session.Wait(launch); },
                     "stream_wait behind a collective that no peer joined");
    ExpectRule("late.label", LastError().find(launch.label) != std::string::npos,
               "a collective's timeout does not give its launch's label: ", LastError());
  }
  peer.Share();
}

}  // namespace

Checks FailureChecks() {
  Checks checks;
  AddGroupChecks(checks, "collective.refuses_different_calls", RefusesDifferentCalls, {2});
  AddGroupChecks(checks, "collective.abort_ends_stuck_work", AbortEndsStuckWork, {2});
  AddGroupChecks(checks, "collective.split_ends_at_abort", AbortEndsASplit, {2});
  AddGroupChecks(checks, "collective.failure_reaches_an_event", FailureReachesAnEvent, {2});
  AddGroupChecks(checks, "collective.can_be_interrupted", InterruptEndsABlockingCall, {2});
  checks.back().before_start = InterruptOneThread;
  checks.push_back({"collective.times_out.world_2", TimesOut, 2});
  return checks;
}

}  // namespace tenon::conformance
