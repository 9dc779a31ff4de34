// The command line of tenon-conformance.
#include <fnmatch.h>
#include <getopt.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <stdexcept>

#include "sdk/conformance/check.h"
#include "sdk/conformance/junit.h"
#include "sdk/conformance/rules.h"
#include "sdk/conformance/suites.h"
#include "sdk/conformance/timing/timing.h"

namespace tenon::conformance {
namespace {

constexpr char kUsage[] = R"(usage: tenon-conformance [OPTIONS] DRIVER.so
Checks each level that a Tenon driver offers against reference results.
  --only PATTERN   run the checks whose names match, as 'kernel.*' does; may be repeated
  --list           print the checks' names
  --rules          print the rules that a failure can name
  --time           time copies, kernels and collectives instead, the costliest kernels first;
                   --only and --list then take the names of those rows
  --junit FILE     also write the results as JUnit XML
  --timeout S      count a check as hung after S seconds (default 60), and one that may
                   compile many kernels after five times that
  --cache FOLDER   keep compiled kernels there for the next run; by default none is kept
  --rank-env N=V   set the variable N to V in each rank's process, with {} in V replaced by the
                   rank; may be repeated
  --strict         also demand what the ABI leaves open: that collectives and attention round
                   16-bit results once, and that reductions keep NaN and repeat bit for bit
Exits with 1 if a check failed, and with 2 on a bad command line.
)";

Checks AllChecks() {
  Checks all;
  for (const auto suite : kSuites) {
    std::ranges::move(suite(), std::back_inserter(all));
  }
  std::ranges::move(CompileChecks(), std::back_inserter(all));
  std::ranges::move(PortableChecks(all), std::back_inserter(all));
  return all;
}

// The first of `all` is always chosen.
Checks Select(const Checks& all, const std::vector<std::string>& patterns) {
  const auto matches = [](const std::string& pattern, const Check& check) {
    return fnmatch(pattern.c_str(), check.name.c_str(), 0) == 0;
  };
  for (const std::string& pattern : patterns) {
    if (std::ranges::none_of(all, [&](const Check& check) { return matches(pattern, check); })) {
      throw std::runtime_error("no check matches '" + pattern + "'; --list prints their names");
    }
  }
  Checks chosen = {all.front()};
  std::copy_if(all.begin() + 1, all.end(), std::back_inserter(chosen), [&](const Check& check) {
    return patterns.empty() ||
           std::ranges::any_of(patterns, [&](const auto& each) { return matches(each, check); });
  });
  return chosen;
}

std::vector<Outcome> RunAll(const Checks& checks, const Options& options) {
  std::vector<Outcome> outcomes;
  for (const Check& check : checks) {
    const Outcome& outcome = outcomes.emplace_back(Run(check, options));
    const char* word = outcome.verdict == Verdict::kPassed   ? "passed"
                       : outcome.verdict == Verdict::kAbsent ? "absent"
                                                             : "FAILED";
    std::printf("%s  %-*s%s\n", word, outcome.detail.empty() ? 0 : 44,
                (check.name + (outcome.detail.empty() ? "" : " ")).c_str(), outcome.detail.c_str());
    if (outcomes.front().verdict == Verdict::kFailed) {
      std::puts("The other checks need a driver that starts, and were not run.");
      break;
    }
  }
  std::puts(Join("\n", Count(outcomes, Verdict::kPassed), " passed, ",
                 Count(outcomes, Verdict::kFailed), " failed, ", Count(outcomes, Verdict::kAbsent),
                 " absent")
                .c_str());
  return outcomes;
}

std::pair<std::string, std::string> Assignment(const std::string& text) {
  const size_t sign = text.find('=');
  if (sign == 0 || sign == std::string::npos) {
    throw std::runtime_error("--rank-env takes NAME=VALUE, not '" + text + "'");
  }
  return {text.substr(0, sign), text.substr(sign + 1)};
}

int Main(int argc, char** argv) {
  constexpr option kFlags[] = {{"only", 1, nullptr, 'o'},
                               {"list", 0, nullptr, 'l'},
                               {"junit", 1, nullptr, 'j'},
                               {"strict", 0, nullptr, 's'},
                               {"timeout", 1, nullptr, 't'},
                               {"cache", 1, nullptr, 'c'},
                               {"rank-env", 1, nullptr, 'e'},
                               {"help", 0, nullptr, 'h'},
                               {"rules", 0, nullptr, 'r'},
                               {"time", 0, nullptr, 'm'},
                               {}};
  Options options;
  std::vector<std::string> patterns;
  std::string junit_path;
  bool list = false, time = false;
  for (int flag = 0; (flag = getopt_long(argc, argv, "h", kFlags, nullptr)) != -1;) {
    if (flag == 'h' || flag == '?') {
      std::fputs(kUsage, flag == 'h' ? stdout : stderr);
      return flag == 'h' ? 0 : 2;
    }
    if (flag == 'r') {
      for (const Rule& rule : Rules())
        std::printf("%-30s%-26s%s\n", rule.name, HeaderOf(rule).c_str(), rule.text);
      return 0;
    }
    if (flag == 'o') patterns.emplace_back(optarg);
    if (flag == 'j') junit_path = optarg;
    if (flag == 'c') options.cache = optarg;
    if (flag == 'e') options.rank_environment.push_back(Assignment(optarg));
    list |= flag == 'l';
    time |= flag == 'm';
    options.strict |= flag == 's';
    if (flag != 't') continue;
    char* end = nullptr;
    options.timeout_s = std::strtod(optarg, &end);
    if (*end != '\0' || !(options.timeout_s > 0)) {
      throw std::runtime_error(Join("--timeout takes seconds above 0, not '", optarg, "'"));
    }
  }
  if (time && !junit_path.empty()) throw std::runtime_error("--time writes no JUnit XML");
  const Checks checks = Select(time ? Timings() : AllChecks(), patterns);
  for (const Check& check : checks) RuleOf((time ? "time." : "") + check.name);  // Each has one.
  if (list) {
    for (const Check& check : checks) std::puts(check.name.c_str());
    return 0;
  }
  if (optind != argc - 1) throw std::runtime_error("name one driver's library; see --help");
  options.driver = argv[optind];
  std::ofstream junit;
  if (!junit_path.empty())
    junit.open(junit_path, std::ios::app);  // Fails early, and loses nothing.
  if (!junit) throw std::runtime_error("cannot write " + junit_path);
  junit.close();

  const TenonStore temporary;  // The checks of one run share their kernels.
  if (options.cache.empty()) options.cache = temporary.folder;
  if (time) return ReportTimings(checks, options) ? 0 : 1;
  const std::vector<Outcome> outcomes = RunAll(checks, options);
  if (!junit_path.empty()) {
    junit.open(junit_path);
    WriteJunit(junit, options.driver, outcomes);
    if (!junit) throw std::runtime_error("cannot write " + junit_path);
  }
  return Count(outcomes, Verdict::kFailed) > 0 ? 1 : 0;
}

}  // namespace
}  // namespace tenon::conformance

int main(int argc, char** argv) {
  try {
    return tenon::conformance::Main(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tenon-conformance: %s\n", error.what());
    return 2;
  }
}
