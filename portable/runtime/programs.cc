#include "portable/runtime/programs.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <exception>
#include <mutex>
#include <optional>
#include <sstream>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "drivers/common/error.h"
#include "portable/runtime/diagnostics.h"
#include "portable/runtime/disk_cache.h"
#include "portable/runtime/library.h"

namespace tenon::portable {
namespace {

using drivers::Join;

constexpr std::pair<std::string_view, std::string_view> kSources[] = {
#include "portable/source/sources.inc"
};

constexpr uint64_t kCacheBytes = uint64_t{1} << 30;
constexpr double kFirstReportSeconds = 3, kReportSeconds = 10;

// A thread waits no longer for another's compilation, and then compiles the program too. It may
// hold what the other needs to end: a driver that polls for Ctrl-C takes Python's lock.
constexpr std::chrono::seconds kPatience(10);

struct Entry {
  int builders = 0;
  std::optional<TenonProgram*> program;
  std::string log;  // Why the program is null.
};

struct Device {
  std::once_flag asked;
  std::optional<TenonTarget> target;
  std::mutex mutex;  // Not held while a program compiles.
  std::condition_variable built;
  std::unordered_map<std::string, Entry> programs;
};

Device& DeviceAt(int32_t device) {
  static auto* const devices = new Device[TheHost().devices.size()];
  return devices[device];
}

std::atomic<int64_t> launches = 0;
thread_local int64_t thread_launches = 0;
std::mutex& counts_mutex = *new std::mutex;
Counts counts{};

void Warn(const std::string& message) { TheHost().core->log(TENON_LOG_WARNING, message.c_str()); }

std::string WhyUnusable(const TenonTarget& target) {
  if (target.identity == nullptr || target.prelude == nullptr) return "no identity or no prelude";
  if (target.group_size > 1024 || !std::has_single_bit(uint32_t(target.group_size))) {
    return Join("the group size ", target.group_size, ", which is no power of two up to 1,024");
  }
  if (target.shared_bytes < 16384) return "under 16,384 bytes for shared arrays";
  return target.argument_bytes < 1024 ? "under 1,024 bytes for arguments" : "";
}

std::string Expanded(const TenonTarget& target, const std::string& text) {
  std::string source =
      Join("#define TENON_GROUP_SIZE ", target.group_size, "\n", target.prelude, "\n");
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const auto* file = std::ranges::find_if(
        kSources, [&](const auto& each) { return line == Join("#include \"", each.first, "\""); });
    source += file == std::end(kSources) ? line + "\n"
                                         : Join("#line 1 \"", file->first, "\"\n", file->second);
  }
  return source;
}

void CountCompiled(int32_t device, double seconds) {
  const Host& host = TheHost();
  const std::scoped_lock lock(counts_mutex);
  ++counts.compiled;
  counts.compile_seconds += seconds;
  static double next_report = kFirstReportSeconds;
  if (!host.shows_progress || counts.compile_seconds < next_report) return;
  next_report = counts.compile_seconds + kReportSeconds;
  std::fprintf(stderr, "tenon: compiling kernels for %s: %lld so far, in %.0f s.%s\n",
               host.devices[device].name, static_cast<long long>(counts.compiled),
               counts.compile_seconds, host.cache.empty() ? "" : " Later runs will reuse them.");
}

void Keep(const std::string& key, const std::string& binary) {
  const std::filesystem::path& folder = TheHost().cache;
  static std::atomic_flag trimmed, warned;
  try {
    WriteCached(folder, key, binary);
    if (!trimmed.test_and_set()) TrimCache(folder, kCacheBytes);
  } catch (const std::system_error& error) {
    if (warned.test_and_set()) return;
    Warn(Join("Compiled kernels cannot be kept in ", folder.string(), " (", error.code().message(),
              "), so each run compiles them again. Set TENON_CACHE_DIR to another folder."));
  }
}

TenonProgram* Build(const TenonLaunch& launch, const std::string& text, std::string& log) {
  const Host& host = TheHost();
  const TenonTarget& target = *TargetOf(launch.device);
  const std::string source = Expanded(target, text);
  const std::string key = Join(host.driver, "\n", target.identity, "\n", source);
  TenonProgram* program = nullptr;
  const auto load = [&](const std::string& binary) {
    return host.compiler.load(host.context, launch.device, binary.data(), binary.size(), &program);
  };
  if (const auto cached = host.cache.empty() ? std::nullopt : ReadCached(host.cache, key);
      cached && load(*cached) == TENON_OK) {
    const std::scoped_lock lock(counts_mutex);
    ++counts.loaded_from_disk;
    return program;
  }

  const auto start = std::chrono::steady_clock::now();
  std::optional<std::string> binary = "";
  // No exception may cross the driver.
  const auto emit = [](void* sink, const void* bytes, size_t count) {
    try {
      static_cast<decltype(binary)*>(sink)->emplace(static_cast<const char*>(bytes), count);
    } catch (const std::exception&) {
      static_cast<decltype(binary)*>(sink)->reset();
    }
  };
  TenonStatus status =
      host.compiler.compile(host.context, launch.device, source.c_str(), emit, &binary);
  if (!binary) throw std::bad_alloc();
  if (status == TENON_OK) status = load(*binary);
  if (status == TENON_OK) {
    if (!host.cache.empty()) Keep(key, *binary);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    CountCompiled(launch.device, taken.count());
    return program;
  }
  // These are no fault of the source, so a later call tries again.
  if (status == TENON_INTERRUPTED || status == TENON_OUT_OF_MEMORY) drivers::CheckCore(status);
  log = host.take_failure();
  return nullptr;
}

struct Built {
  TenonProgram* program;
  std::string log;
  bool by_this_call;
};

Built FindOrBuild(const TenonLaunch& launch, const std::string& text) {
  Device& device = DeviceAt(launch.device);
  std::unique_lock lock(device.mutex);
  Entry& entry = device.programs[text];
  if (!entry.program) {
    device.built.wait_for(lock, kPatience, [&] { return entry.program || entry.builders == 0; });
  }
  if (entry.program) return {*entry.program, entry.log, false};
  ++entry.builders;
  lock.unlock();
  Built built{nullptr, "", true};
  std::exception_ptr error;
  try {
    built.program = Build(launch, text, built.log);
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  --entry.builders;
  device.built.notify_all();
  if (error) std::rethrow_exception(error);
  entry.program = built.program;
  entry.log = built.log;
  return built;
}

}  // namespace

const TenonTarget* TargetOf(int32_t device) {
  Device& state = DeviceAt(device);
  std::string why;
  std::call_once(state.asked, [&] {
    const Host& host = TheHost();
    TenonTarget target{.size = sizeof(TenonTarget)};
    const bool given = host.compiler.target(host.context, device, &target) == TENON_OK;
    why = given ? WhyUnusable(target) : "no target: " + host.take_failure();
    // Vectors are for items that have a core to themselves.
    target.vector_width = target.group_size > 1
                              ? 1
                              : std::bit_floor(uint32_t(std::clamp(target.vector_width, 1, 16)));
    if (why.empty()) state.target = target;
  });
  if (!why.empty()) {
    Warn(
        Join("Device ", device, " cannot run portable kernels, since its driver gives ", why, "."));
  }
  return state.target ? &*state.target : nullptr;
}

TenonProgram* ProgramFor(const TenonLaunch& launch, const std::string& text) {
  const Built built = FindOrBuild(launch, text);
  if (built.program != nullptr || !built.by_this_call) return built.program;
  Warn(Join(launch.label, ": a portable kernel did not compile, so calls that need it take the ",
            "next route. The driver reports: ", built.log));
  const std::scoped_lock lock(counts_mutex);
  ++counts.failed;
  return nullptr;
}

std::optional<std::string> ErrorsOf(const TenonLaunch& launch, const std::string& text) {
  const Built built = FindOrBuild(launch, text);
  return built.program == nullptr ? std::optional(built.log) : std::nullopt;
}

void CountLaunch() {
  launches.fetch_add(1, std::memory_order_relaxed);
  ++thread_launches;
}

int64_t& ThreadLaunches() { return thread_launches; }

Counts CountsSoFar() {
  const std::scoped_lock lock(counts_mutex);
  counts.launches = launches;
  return counts;
}

}  // namespace tenon::portable
