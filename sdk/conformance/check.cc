#include "sdk/conformance/check.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <stdexcept>

#include "sdk/conformance/lending.h"

namespace tenon::conformance {
namespace {

using Clock = std::chrono::steady_clock;

// In a rank's process.
std::string report_folder, rank_prefix, remark;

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
  } catch (const std::exception& error) {
    Conclude(Verdict::kFailed, error.what());
  } catch (...) {
    Conclude(Verdict::kFailed, "an exception left the driver");
  }
  std::abort();
}

[[noreturn]] void RunRank(const Check& check, const Options& options, int rank,
                          TenonStore* stores) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core_file = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core_file);
  std::set_terminate(FailWithCurrentException);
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
    Session session(OpenDriver(options.driver));
    session.rank = rank;
    session.world = check.world;
    session.stores = stores;
    session.strict = options.strict;
    LendPortableKernels(session, options.cache);
    check.body(session);
  }
  Report(Join("passed", rank).c_str(), "P" + remark);
  std::exit(0);  // The driver's own exit handlers may still crash.
}

}  // namespace

Outcome Run(const Check& check, const Options& options) {
  TenonStore reports, stores[kStores];
  report_folder = reports.folder;
  const auto start = Clock::now();
  const auto seconds = [&] { return std::chrono::duration<double>(Clock::now() - start).count(); };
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
        trouble = Join(who, "crashed: ", strsignal(WTERMSIG(status)));
      } else if (!Contents(conclusion).empty()) {
        concluded = true;
      } else if (status != 0 || Contents(Join(reports.folder, "/passed", rank)).empty()) {
        trouble = Join(who, "exited with status ", WEXITSTATUS(status));
      }
    }
    if (trouble.empty() && !concluded && seconds() > check.patience * options.timeout_s) {
      trouble = Join("hung: no result after ", check.patience * options.timeout_s, " s");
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
  Report("conclusion",
         Join(static_cast<char>(verdict), verdict == Verdict::kFailed ? rank_prefix : "", detail));
  _exit(1);
}

void Remark(const std::string& detail) { remark = detail; }

void ExpectFailure(TenonStatus status, TenonStatus expected, const std::string& what) {
  const std::string found = Describe(status), message = LastError(), wanted = Describe(expected);
  Expect(status == expected, what, " gave ", found, ", not ", wanted.substr(0, wanted.find(' ')));
  Expect(!message.empty(), what, " failed with no message: return core->fail(status, \"why\")");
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
