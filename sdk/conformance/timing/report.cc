// The tables of the timings.
#include <array>
#include <cmath>
#include <cstdio>
#include <ranges>

#include "sdk/conformance/suites.h"
#include "sdk/conformance/timing/timing.h"

namespace tenon::conformance {
namespace {

using Cells = std::vector<std::string>;

// With three digits, or all those before the point.
std::string Figure(double value) {
  char text[32];
  std::snprintf(text, sizeof(text), "%.*f", value >= 100 ? 0 : value >= 10 ? 1 : 2, value);
  return text;
}

std::string Duration(double seconds) {
  if (seconds >= 1) return Figure(seconds) + " s";
  return seconds >= 1e-3 ? Figure(seconds * 1e3) + " ms" : Figure(seconds * 1e6) + " us";
}

std::string Percent(double fraction) { return Join(std::lround(100 * fraction), "%"); }

void Print(const std::string& title, const std::vector<Cells>& table) {
  if (table.size() < 2) return;
  std::vector<int> widths(table[0].size());
  for (const Cells& cells : table) {
    for (size_t i = 0; i < cells.size(); ++i) widths[i] = std::max<int>(widths[i], cells[i].size());
  }
  std::printf("\n%s\n", title.c_str());
  for (const Cells& cells : table) {
    std::printf("%-*s", widths[0], cells[0].c_str());
    for (size_t i = 1; i < cells.size(); ++i) std::printf("  %*s", widths[i], cells[i].c_str());
    std::puts("");
  }
}

struct Result {
  std::array<double, 5> numbers{};  // As timing.h lists them.
  std::string otherwise;            // What to print if there is no time.
  double seconds() const { return numbers[0]; }
  std::string Time() const { return seconds() > 0 ? Duration(seconds()) : otherwise; }
};

class Report {
 public:
  Report(const Checks& rows, const Options& options) : rows_(rows), options_(options) {}

  bool Run() {
    const Outcome start = conformance::Run(DriverChecks()[0], options_);
    std::puts(((start.verdict == Verdict::kPassed ? "" : "FAILED  driver.starts  ") + start.detail)
                  .c_str());
    if (start.verdict != Verdict::kPassed) return false;
    copy_ = Measure(rows_[0]);
    Copies();
    for (const char* dtype : {"bfloat16", "float32"}) Kernels(dtype);
    Collectives();
    std::fputs(notes_.c_str(), stdout);
    return passed_;
  }

 private:
  auto Rows(std::string_view start, std::string_view end = "") const {
    return rows_ | std::views::filter([=](const Check& row) {
             return row.name.starts_with(start) && row.name.ends_with(end);
           });
  }

  Result Measure(Check row) {
    const std::string name = std::exchange(row.name, "time." + row.name);
    const Outcome outcome = conformance::Run(row, options_);
    Result result;
    if (outcome.verdict == Verdict::kFailed) {
      passed_ = false;
      notes_ += Join("\nFAILED  ", name, "  ", outcome.detail, "\n");
      result.otherwise = "FAILED";
    } else if (outcome.verdict == Verdict::kAbsent) {
      result.otherwise = outcome.detail.starts_with("declined") ? "declined" : "absent";
    } else {
      std::istringstream words(outcome.detail);
      for (double& number : result.numbers) words >> number;
      words >> result.otherwise;
    }
    return result;
  }

  static std::string Rate(double amount, double seconds) {
    return amount > 0 && seconds > 0 ? Figure(amount / seconds / 1e9) : "-";
  }

  std::string OfCopy(double bytes, double seconds) const {
    if (seconds <= 0 || copy_.seconds() <= 0) return "-";
    return Percent(bytes / seconds / (copy_.numbers[1] / copy_.seconds()));
  }

  void Copies() {
    std::vector<Cells> copies = {{"", "time", "GB/s"}}, latencies = {{"", "time"}};
    for (const Check& row : Rows("copy.")) {
      const Result result = &row == rows_.data() ? copy_ : Measure(row);
      copies.push_back({row.name, result.Time(), Rate(result.numbers[1], result.seconds())});
    }
    Print("Large copies. Within the device, the rate counts the bytes read and those written.",
          copies);
    for (const Check& row : Rows("latency.")) latencies.push_back({row.name, Measure(row).Time()});
    Print("Calls on one element, queued one after another.", latencies);
  }

  void Kernels(const char* dtype) {
    struct Kernel {
      std::string name;
      Result own, portable;
      // Tenon tries the driver's kernel first.
      const Result& used() const { return own.seconds() > 0 ? own : portable; }
      bool served() const { return used().seconds() > 0; }
      double bytes() const { return std::max(own.numbers[2], portable.numbers[2]); }
      double flops() const { return std::max(own.numbers[3], portable.numbers[3]); }
      double calls() const { return std::max(own.numbers[4], portable.numbers[4]); }
      // Those that are left to the CPU go by their work, at some 16 FLOPs in the time of a byte.
      auto Importance() const {
        const double cost = served() ? used().seconds() : bytes() + flops() / 16;
        return std::tuple(calls() > 0, !served(), std::max(calls(), 1.0) * cost);
      }
    };
    std::vector<Kernel> kernels;
    double step = 0;
    for (const Check& row : Rows("kernel.", dtype)) {
      const Kernel& kernel =
          kernels.emplace_back(row.name, Measure(row), Measure(PortableChecks({row})[0]));
      step += kernel.calls() * kernel.used().seconds();
    }
    std::ranges::stable_sort(kernels, std::greater(), &Kernel::Importance);
    const auto time = [](const Result& result) {
      return (result.seconds() > 0 && result.numbers[1] < 1 ? "~" : "") + result.Time();
    };
    std::vector<Cells> table = {
        {"", "share", "calls", "driver", "portable", "GB/s", "of copy", "GFLOP/s"}};
    for (const Kernel& kernel : kernels) {
      const double seconds = kernel.used().seconds();
      table.push_back({kernel.name,
                       !kernel.served()     ? "CPU"
                       : kernel.calls() > 0 ? Percent(kernel.calls() * seconds / step)
                                            : "-",
                       Join(kernel.calls()), time(kernel.own), time(kernel.portable),
                       Rate(kernel.bytes(), seconds),
                       kernel.flops() > 0 ? "-" : OfCopy(kernel.bytes(), seconds),
                       Rate(kernel.flops(), seconds)});
    }
    Print(Join("Kernels in ", dtype, ", by their share of a transformer's training step (width ",
               kTraining.width, ", ", kTraining.tokens,
               " tokens).\nCPU: no kernel serves it. ~: scaled up from a smaller call."),
          table);
  }

  void Collectives() {
    const int world = static_cast<int>(std::clamp(copy_.numbers[2], 2.0, 8.0));
    std::vector<Cells> table = {{""}};
    for (const uint64_t bytes : kCollectiveBytes) {
      table[0].push_back(bytes < 1 << 20 ? Join(bytes >> 10, " KiB") : Join(bytes >> 20, " MiB"));
    }
    table[0].insert(table[0].end(), {"GB/s", "of copy"});
    for (Check row : Rows("collective.")) {
      row.world = world;
      const Result result = Measure(row);
      Cells& cells = table.emplace_back(Cells{row.name});
      size_t largest = 0;
      for (size_t i = 0; i < std::size(kCollectiveBytes); ++i) {
        const double seconds = result.numbers[i];
        if (seconds > 0) largest = i;
        cells.push_back(i == 0 ? result.Time() : seconds > 0 ? Duration(seconds) : "-");
      }
      cells.push_back(Rate(kCollectiveBytes[largest], result.numbers[largest]));
      cells.push_back(OfCopy(kCollectiveBytes[largest], result.numbers[largest]));
    }
    Print(Join("Collectives among ", world,
               " ranks, by the size of the whole tensor. The rate is that of the largest."),
          table);
  }

  const Checks& rows_;
  const Options& options_;
  Result copy_;
  std::string notes_;
  bool passed_ = true;
};

}  // namespace

bool ReportTimings(const Checks& rows, const Options& options) {
  return Report(rows, options).Run();
}

}  // namespace tenon::conformance
