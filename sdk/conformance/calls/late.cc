// Failures that come after their call has returned. An index out of range is the one that a check
// can cause on a single rank.
#include "sdk/conformance/calls/workload.h"
#include "sdk/conformance/runtime/filler.h"
#include "sdk/conformance/suites.h"

namespace tenon::conformance {
namespace {

class BadIndex {
 public:
  explicit BadIndex(Session& session) : launch(session.NewLaunch()) {
    for (const Workload& workload : KernelWorkloads()) {
      if (!trial_ && Call(session, workload, kTiny, TENON_FLOAT32).indexes) {
        trial_ = Trial::Find(session, launch, workload, kTiny);
      }
    }
    Need(trial_ != nullptr, "needs a kernel that takes indices");
    trial_->call.bad_indices = true;
    trial_->call.Fill(launch, trial_->block);
  }

  void Queue() {
    const TenonStatus status = trial_->call.Run(launch, trial_->block);
    trial_->call.Wipe();
    Need(status != TENON_BAD_INDEX && status != TENON_DECLINED,
         "the call itself refuses a bad index");
    Require(status, trial_->call.workload.name);
    LastError().clear();
  }

  void ExpectReport(TenonStatus status, const char* wait) const {
    ExpectFailure(status, TENON_BAD_INDEX,
                  Join(wait, " behind a ", trial_->call.workload.name, " with a bad index"));
    ExpectRule("late.label", LastError().find(kCallsLabel) != std::string::npos, wait,
               " does not give the launch's label: ", LastError());
  }

  void ExpectNoMore() {
    const Under once("late.once");
    Require(trial_->call.driver.Wait(launch), "a second wait");
    Expect(!trial_->Repeat(launch) || trial_->Agrees(launch),
           "a good call after a bad one went wrong");
    trial_->call.Fill(launch, trial_->block);
  }

  const TenonLaunch launch;

 private:
  std::unique_ptr<Trial> trial_;
};

TenonStatus Poll(const std::function<TenonStatus()>& wait) {
  TenonStatus status = wait();
  for (; status == TENON_PENDING; status = wait())
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  return status;
}

void InStreamWaits(Session& session) {
  BadIndex bad(session);
  const Filler filler(session, bad.launch);
  bad.Queue();
  bad.ExpectReport(session.Wait(bad.launch), "stream_wait");
  bad.ExpectNoMore();

  bad.Queue();
  filler.Queue();
  bad.ExpectReport(Poll([&] { return session.Wait(bad.launch, 0); }), "stream_wait with timeout 0");
  ExpectRule("late.ended", session.Wait(bad.launch, 0) != TENON_PENDING,
             "stream_wait reported a failure while later work was still running");
  bad.ExpectNoMore();
}

void InEventWaits(Session& session) {
  BadIndex bad(session);
  const TenonLaunch other = session.NewLaunch();
  TenonEvent *earlier = session.NewEvent(), *event = session.NewEvent();
  const auto wait = [&](TenonEvent* on, int64_t timeout_ns = TENON_FOREVER) {
    return session.runtime->event_wait(session.context, on, timeout_ns);
  };
  for (const int64_t timeout_ns : {TENON_FOREVER, 0}) {
    bad.Queue();
    session.Record(event, bad.launch);
    bad.ExpectReport(Poll([&] { return wait(event, timeout_ns); }), "event_wait");
    bad.ExpectNoMore();
  }
  {
    const Under following("late.through_events");
    bad.Queue();
    session.Record(event, bad.launch);
    session.QueueWait(other, event);
    bad.ExpectReport(session.Wait(other), "stream_wait on a stream that waited for an event");
    bad.ExpectNoMore();
  }
  // One flag for the whole device would give the failure to whoever asks first.
  const Under covering("late.covered");
  session.Record(earlier, bad.launch);
  bad.Queue();
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  Require(wait(earlier), "event_wait for a record from before the failure");
  Require(session.Wait(other), "stream_wait on a stream that the failure did not reach");
  bad.ExpectReport(session.Wait(bad.launch), "stream_wait, after two waits that did not cover it,");
}

}  // namespace

Checks LateFailureChecks() {
  return {{"late.in_stream_waits", InStreamWaits}, {"late.in_event_waits", InEventWaits}};
}

}  // namespace tenon::conformance
