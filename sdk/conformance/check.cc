#include "sdk/conformance/check.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>

#include "sdk/conformance/lending.h"
#include "sdk/conformance/rules.h"

namespace tenon::conformance {
namespace {

// The rule that each rank is under, in memory that outlives a crash. Names are literals, which lie
// at one address in every fork.
std::atomic<const char*>* RuleOfEachRank() {
  static void* const page =
      mmap(nullptr, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) std::abort();
  return static_cast<std::atomic<const char*>*>(page);
}

// In a rank's process.
std::string report_folder, rank_prefix, remark;
int own_rank = 0;

// Only the first report of a name counts.
void Report(const char* name, const std::string& text) {
  const std::string draft = Join(report_folder, "/", gettid());
  std::ofstream(draft) << text;
  if (link(draft.c_str(), Join(report_folder, "/", name).c_str()) != 0) return;
}

std::string Contents(const std::string& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

[[noreturn]] void FailWithCurrentException() {
  try {
    if (std::current_exception()) throw;
  } catch (const Failure& failure) {
    Breach(failure.rule, failure.what());
  } catch (const std::exception& error) {
    Breach("errors.exceptions", Join("an exception left the driver: ", error.what()));
  } catch (...) {
    Breach("errors.exceptions", "an exception left the driver");
  }
  Breach(nullptr, "std::terminate was called", "errors.exceptions");
}

// The tool has a C++ runtime of its own, and an exception ends in the handler of the one that
// threw.
void HandleTheDriversExceptions() {
  void* runtime = dlopen("libstdc++.so.6", RTLD_NOW | RTLD_NOLOAD);
  void* set = runtime != nullptr ? dlsym(runtime, "_ZSt13set_terminatePFvvE") : nullptr;
  if (set != nullptr)
    reinterpret_cast<decltype(&std::set_terminate)>(set)(FailWithCurrentException);
}

[[noreturn]] void RunRank(const Check& check, const Options& options, int rank,
                          TenonStore* stores) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core_file = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core_file);
  std::set_terminate(FailWithCurrentException);
  own_rank = rank;
  if (check.world > 1) {
    rank_prefix = Join("rank ", rank, ": ");
    setenv("LOCAL_WORLD_SIZE", Join(check.world).c_str(), 1);
  }
  for (auto [name, value] : options.rank_environment) {
    for (size_t at = 0; (at = value.find("{}")) != std::string::npos;)
      value.replace(at, 2, Join(rank));
    setenv(name.c_str(), value.c_str(), 1);
  }
  {
    const TenonDriver& tables = OpenDriver(options.driver);
    HandleTheDriversExceptions();
    static TenonCore core = *FakeCore();
    if (check.before_start != nullptr) check.before_start(tables, core);
    Session session(tables, &core);
    session.rank = rank;
    session.world = check.world;
    session.stores = stores;
    session.strict = options.strict;
    LendPortableKernels(session, options.cache);
    check.body(session);
    RuleOfEachRank()[rank] = "driver.teardown";
  }
  Exit();
}

}  // namespace

Outcome Run(const Check& check, const Options& options) {
  TenonStore reports, stores[kStores];
  report_folder = reports.folder;
  const auto start = Clock::now();
  const auto seconds = [&] { return SecondsSince(start); };
  std::atomic<const char*>* const rules = RuleOfEachRank();
  const char* const own_rule = RuleOf(check.name).name;
  for (int rank = 0; rank < check.world; ++rank) rules[rank] = own_rule;
  std::fflush(nullptr);
  std::vector<pid_t> ranks;
  std::string trouble;
  while (trouble.empty() && std::ssize(ranks) < check.world) {
    const pid_t child = fork();
    if (child == 0) RunRank(check, options, ranks.size(), stores);
    if (child < 0) trouble = Join("cannot fork: ", std::strerror(errno));
    ranks.push_back(std::max(child, 0));
  }

  const std::string conclusion = reports.folder + "/conclusion";
  bool concluded = false;
  while (trouble.empty() && !concluded && std::ranges::count(ranks, 0) < check.world) {
    usleep(1000);
    for (int rank = 0; rank < check.world; ++rank) {
      int status = 0;
      if (ranks[rank] == 0 || waitpid(ranks[rank], &status, WNOHANG) <= 0) continue;
      ranks[rank] = 0;
      const std::string who = check.world > 1 ? Join("rank ", rank, " ") : "";
      if (WIFSIGNALED(status)) {
        trouble = Join(who, "crashed: ", strsignal(WTERMSIG(status)), Cite(rules[rank]));
      } else if (!Contents(conclusion).empty()) {
        concluded = true;
      } else if (status != 0 || Contents(Join(reports.folder, "/passed", rank)).empty()) {
        trouble = Join(who, "exited with status ", WEXITSTATUS(status), Cite(rules[rank]));
      }
    }
    if (trouble.empty() && !concluded && seconds() > check.patience * options.timeout_s) {
      // The ranks that are not under a narrower rule are likely to be waiting for one that is.
      const char* rule = own_rule;
      for (int rank = 0; rank < check.world; ++rank) {
        if (ranks[rank] != 0 && rules[rank] != own_rule) rule = rules[rank];
      }
      trouble =
          Join("hung: no result after ", check.patience * options.timeout_s, " s", Cite(rule));
    }
  }
  std::erase(ranks, 0);
  for (const pid_t child : ranks) kill(child, SIGKILL);
  // A process stuck in a kernel driver may not die at once, and must not hold up the other checks.
  for (int attempt = 0; attempt < 5000 && !ranks.empty(); ++attempt) {
    usleep(1000);
    std::erase_if(ranks, [](pid_t child) { return waitpid(child, nullptr, WNOHANG) != 0; });
  }
  if (!trouble.empty()) return {check.name, Verdict::kFailed, trouble, seconds()};
  const std::string report = Contents(concluded ? conclusion : reports.folder + "/passed0");
  return {check.name, static_cast<Verdict>(report[0]), report.substr(1), seconds()};
}

void Conclude(Verdict verdict, const std::string& detail) {
  if (verdict == Verdict::kFailed) Breach(nullptr, detail);
  Report("conclusion", static_cast<char>(verdict) + detail);
  _exit(1);
}

void Breach(const char* rule, const std::string& detail, const char* suspect) {
  Report("conclusion", Join(static_cast<char>(Verdict::kFailed), rank_prefix, detail,
                            Cite(rule != nullptr ? rule : RuleOfEachRank()[own_rank].load()),
                            suspect != nullptr ? Cite(suspect, "probably by breaking") : ""));
  _exit(1);
}

void Exit() {
  Report(Join("passed", own_rank).c_str(), "P" + remark);
  std::exit(0);  // The driver's own exit handlers may still crash.
}

void ContinueInChild() {
  const pid_t child = fork();
  Need(child >= 0, Join("cannot fork: ", std::strerror(errno)));
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return;
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (WIFSIGNALED(status))
    Breach(nullptr, Join("the child crashed: ", strsignal(WTERMSIG(status))));
  _exit(WEXITSTATUS(status));
}

Under::Under(const char* rule) : before_(RuleOfEachRank()[own_rank]) {
  if (rule != nullptr) RuleOfEachRank()[own_rank] = rule;
}

Under::~Under() {
  // A Failure may unwind the stack before it is reported.
  if (std::uncaught_exceptions() == 0) RuleOfEachRank()[own_rank] = before_;
}

void Remark(const std::string& detail) { remark = detail; }

void ExpectFailure(TenonStatus status, TenonStatus expected, const std::string& what) {
  const std::string found = Describe(status), message = LastError(), wanted = Describe(expected);
  Expect(status == expected, what, " gave ", found, ", not ", wanted.substr(0, wanted.find(' ')));
  ExpectRule("errors.message", !message.empty(), what,
             " failed with no message: return core->fail(status, \"why\")");
}

Bytes RandomBytes(uint64_t seed, size_t count) {
  Bytes bytes(count);
  std::mt19937_64 random(seed);
  for (size_t i = 0; i < count; i += 8) {
    const uint64_t word = random();
    std::memcpy(&bytes[i], &word, std::min<size_t>(8, count - i));
  }
  return bytes;
}

void ExpectBytes(const Bytes& found, const Bytes& expected, const std::string& what) {
  if (found == expected) return;
  Expect(false, what, ": byte ", std::ranges::mismatch(found, expected).in1 - found.begin(), " of ",
         found.size(), " is wrong");
}

}  // namespace tenon::conformance
