// What holds for a call of any kernel: order, lent descriptors, threads, determinism and scratch.
#include "sdk/conformance/calls/interleave.h"
#include "sdk/conformance/calls/workload.h"
#include "sdk/conformance/runtime/filler.h"
#include "sdk/conformance/suites.h"
#include "sdk/extensions.h"
#include "tenon/ext/support.h"

namespace tenon::conformance {
namespace {

// Each call is queued behind the copy that brings its inputs.
void OnABusyStream(bool wipe, Session& session) {
  const TenonLaunch launch = session.NewLaunch();
  const Filler filler(session, launch);
  std::vector<std::unique_ptr<Trial>> trials;
  for (const Workload& workload : Workloads()) {
    if (auto trial = Trial::Find(session, launch, workload, kTiny))
      trials.push_back(std::move(trial));
  }
  filler.Queue();
  for (auto& trial : trials) {
    if (!trial->Repeat(launch)) trial->after.clear();
    if (wipe) trial->call.Wipe();
  }
  for (const auto& trial : trials) {
    if (trial->after.empty() || trial->Agrees(launch)) continue;
    Breach(nullptr, Join(trial->call.workload.name, " gave another result on a busy stream",
                         wipe ? ", when its descriptors were overwritten after the call" : ""));
  }
  Require(session.Wait(launch), "stream_wait");
  Remark(Join("kinds of call: ", trials.size()));
}

// The threads differ in shapes, values and scalars, and each call has a block of its own.
bool Race(Session& session, const TenonLaunch (&launches)[2], const Workload& workload) {
  constexpr uint64_t kMostCalls = 384;
  std::unique_ptr<Trial> trials[2];
  TenonBuffer blocks[2];
  for (const int thread : {0, 1}) {
    Sizes sizes = kTiny;
    sizes.tokens *= 1 + thread;
    trials[thread] = Trial::Find(session, launches[thread], workload, sizes, thread);
    if (!trials[thread]) return false;
  }
  const auto calls =
      static_cast<int>(std::clamp<uint64_t>((3 << 19) / trials[1]->call.bytes, 64, kMostCalls));
  for (const int thread : {0, 1}) {
    const uint64_t bytes = trials[thread]->call.bytes, all = calls * bytes;
    blocks[thread] = session.Allocate(all);
    session.Copy(launches[thread], blocks[thread], trials[thread]->before, bytes);
    for (uint64_t done = bytes; done < all; done *= 2) {
      session.Copy(launches[thread], Offset(blocks[thread], done), blocks[thread],
                   std::min(done, all - done));
    }
  }
  bool taken[2][kMostCalls] = {};
  const auto counts = Interleave(session, launches, calls, [&](int thread, int number) {
    Call& call = trials[thread]->call;
    const TenonStatus status =
        call.Run(launches[thread], Offset(blocks[thread], number * call.bytes));
    taken[thread][number] = status != TENON_DECLINED;
    if (taken[thread][number]) Require(status, workload.name);
  });
  for (const int thread : {0, 1}) {
    const Call& call = trials[thread]->call;
    const Bytes found =
        session.Download<char>(launches[thread], blocks[thread], counts[thread] * call.bytes);
    for (int number = 0; number < counts[thread]; ++number) {
      Expect(!taken[thread][number] ||
                 call.Same(&found[number * call.bytes], trials[thread]->after.data(), false),
             workload.name, " gave another result when a second thread called it meanwhile");
    }
    session.Release(blocks[thread]);
  }
  return true;
}

void FromThreads(Session& session) {
  const TenonLaunch launches[] = {session.NewLaunch(), session.NewLaunch()};
  int raced = 0;
  for (const Workload& workload : Workloads()) raced += Race(session, launches, workload) ? 1 : 0;
  Remark(Join("kinds of call: ", raced));
}

void Deterministic(Session& session) {
  TenonLaunch launch = session.NewLaunch();
  launch.flags = TENON_LAUNCH_DETERMINISTIC;
  int compared = 0;
  for (const Workload& workload : KernelWorkloads()) {
    const auto trial = Trial::Find(session, launch, workload, kMedium);
    if (!trial) continue;
    ++compared;
    for (int round = 0; round < 3; ++round) {
      Expect(!trial->Repeat(launch) || trial->Agrees(launch, /*exactly=*/true), workload.name,
             " gave other bits for the same inputs");
    }
  }
  Need(compared > 0, "needs a kernel");
  Remark(Join("kinds of call: ", compared));
}

// The scratch memory that the driver has asked for.
struct {
  Driver* driver;
  std::thread::id caller;
  bool refuse;
  std::vector<std::pair<TenonBuffer, uint64_t>> given;
} scratch;

void LendScratch(const TenonDriver&, TenonCore& core) {
  core.scratch = [](const TenonLaunch* launch, uint64_t bytes, TenonBuffer* out) -> TenonStatus {
    ExpectRule("scratch.call", std::this_thread::get_id() == scratch.caller,
               "scratch was called on another thread");
    ExpectRule("scratch.call", out->size >= sizeof(TenonBuffer),
               "scratch was called with out->size ", out->size);
    *out = scratch.driver->Allocate(bytes, launch->device);
    scratch.given.emplace_back(*out, std::min<uint64_t>(bytes, 1 << 16));
    return scratch.refuse ? FakeCore()->fail(TENON_OUT_OF_MEMORY, "no scratch memory is left")
                          : TENON_OK;
  };
}

void UsesScratch(Session& session) {
  const TenonLaunch launch = session.NewLaunch();
  scratch.driver = &session;
  scratch.caller = std::this_thread::get_id();
  int users = 0;
  for (const Workload& workload : KernelWorkloads()) {
    const auto trial = Trial::Find(session, launch, workload, kTiny);
    auto freed = std::exchange(scratch.given, {});
    if (!trial || freed.empty()) continue;
    ++users;
    for (const auto& [buffer, bytes] : freed)
      session.Write(launch, buffer, Bytes(bytes, 7).data(), bytes);
    trial->Repeat(launch);
    for (const auto& [buffer, bytes] : freed) {
      ExpectRule("scratch.freed", session.Download<char>(launch, buffer, bytes) == Bytes(bytes, 7),
                 workload.name, " wrote to the scratch memory of an earlier call");
    }
    std::ranges::move(std::exchange(scratch.given, {}), std::back_inserter(freed));
    scratch.refuse = true;
    const TenonStatus status = trial->call.Run(launch, trial->block);
    scratch.refuse = false;
    ExpectRule("scratch.failure", scratch.given.empty() || status == TENON_OUT_OF_MEMORY,
               workload.name, " gave ", Describe(status), " when scratch gave TENON_OUT_OF_MEMORY");
    Require(session.Wait(launch), "stream_wait");
    std::ranges::move(std::exchange(scratch.given, {}), std::back_inserter(freed));
    for (const auto& each : freed) session.Release(each.first);
  }
  Need(users > 0, "no kernel asked for any");
  Remark(Join("kinds of call: ", users));
}

// The kernels' own checks compare the answers with what the kernels do.
void AnswersQuestions(Session& session) {
  const auto support = FindExtension<TenonSupport>(ExtensionsOf(session.tables), TENON_EXT_SUPPORT);
  Need(support.has_value() && support->takes != nullptr);
  TenonKernels takes{};
  std::memcpy(&takes, support->takes, std::min(support->takes->size, sizeof(takes)));
  for (const Workload& workload : KernelWorkloads()) {
    Call call(session, workload, kTiny, TENON_FLOAT32);
    const TenonStatus status = call.Run({sizeof(TenonLaunch)}, {sizeof(TenonBuffer)}, &takes);
    if (status != TENON_DECLINED) Require(status, Join("the question about ", workload.name));
  }
}

}  // namespace

// Between them the kernels may have much to compile.
Checks LaunchChecks() {
  constexpr int kPatience = 5;
  return {
      {"launch.in_stream_order", std::bind_front(OnABusyStream, false), 1, kPatience},
      {"launch.keeps_no_descriptors", std::bind_front(OnABusyStream, true), 1, kPatience},
      {"launch.from_threads", FromThreads, 1, kPatience},
      {"launch.deterministic", Deterministic, 1, kPatience},
      {"launch.scratch", UsesScratch, 1, kPatience, LendScratch},
      {"launch.questions", AnswersQuestions},
  };
}

}  // namespace tenon::conformance
