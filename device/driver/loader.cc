#include "device/driver/loader.h"

#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <memory>

#include "device/driver/abi_growth.h"
#include "device/driver/errors.h"
#include "device/driver/fork_probe.h"
#include "device/driver/interrupt.h"
#include "device/driver/text.h"
#include "device/driver/visible_devices.h"
#include "sdk/library_file.h"

namespace tenon {
namespace {

// In kUnchosen the driver has started, and nothing depends yet on which devices are visible.
enum class Phase : int { kUnusable, kAwaited, kUnchosen, kStarting, kStarted };
// What a fork has done to this process's driver.
enum class Forked : uint8_t { kNoHarm, kWithoutThreads, kAfterLateStart, kAfterUse };

Driver* loaded = nullptr;
const TenonCore* services = nullptr;
bool made_threads = false;
std::atomic<Phase> phase{Phase::kUnusable};
std::string& why_no_driver = *new std::string("no driver has been loaded");
const std::string& forked_during_start = *new std::string(
    "this process was forked while its parent was starting the driver. Start the process with "
    "the 'spawn' method");
std::atomic<bool> used{false};
std::atomic<bool> ready{false};  // BeginUse has passed in this very process.
Forked forked = Forked::kNoHarm;

// An older driver's table is shorter than ours, and a newer one's is longer.
template <typename Table>
Table CopyTable(const Table* theirs) {
  Table ours{};
  if (theirs != nullptr) std::memcpy(&ours, theirs, std::min(theirs->size, sizeof(Table)));
  return ours;
}

void RequireFunctions(const Driver& driver) {
#define TENON_REQUIRE(table, function) \
  TORCH_CHECK(driver.table.function, "it lacks the required function " #table "." #function)
  TENON_REQUIRE(runtime, start);
  TENON_REQUIRE(runtime, stop);
  TENON_REQUIRE(runtime, device_info);
  TENON_REQUIRE(runtime, free_memory);
  TENON_REQUIRE(runtime, allocate);
  TENON_REQUIRE(runtime, release);
  TENON_REQUIRE(runtime, copy);
  TENON_REQUIRE(runtime, stream_create);
  TENON_REQUIRE(runtime, stream_destroy);
  TENON_REQUIRE(runtime, stream_wait);
  TENON_REQUIRE(runtime, stream_wait_event);
  TENON_REQUIRE(runtime, event_create);
  TENON_REQUIRE(runtime, event_destroy);
  TENON_REQUIRE(runtime, event_record);
  TENON_REQUIRE(runtime, event_wait);
  if (driver.runtime.allocate_pinned != nullptr) TENON_REQUIRE(runtime, release_pinned);
  if (driver.collectives.create == nullptr) return;
  TENON_REQUIRE(collectives, destroy);
  TENON_REQUIRE(collectives, abort);
  TENON_REQUIRE(collectives, query);
  TENON_REQUIRE(collectives, all_reduce);
  TENON_REQUIRE(collectives, all_gather);
  TENON_REQUIRE(collectives, reduce_scatter);
  TENON_REQUIRE(collectives, broadcast);
  TENON_REQUIRE(collectives, exchange);
#undef TENON_REQUIRE
}

const TenonDriver& OpenLibrary(const std::string& path) {
  const std::string truncated = WhyTruncated(path);
  TORCH_CHECK(truncated.empty(), truncated);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  TORCH_CHECK(library, dlerror(),
              ". Check that it is a shared library for this machine, and install any library that "
              "it needs or add that library's folder to LD_LIBRARY_PATH");
  auto entry = reinterpret_cast<decltype(&tenon_driver)>(FindEntryPoint(library));
  TORCH_CHECK(entry, "it is not a Tenon driver: it exports no tenon_driver(). Set TENON_DRIVER to ",
              "a driver");
  const TenonDriver* tables = entry();
  TORCH_CHECK(tables, "its tenon_driver() returned NULL");
  TORCH_CHECK(tables->abi_major == TENON_ABI_MAJOR, "it was built for ABI major ",
              tables->abi_major, ", and this Tenon speaks major ", TENON_ABI_MAJOR,
              ". Rebuild it against this Tenon's header");
  return *tables;
}

std::unique_ptr<Driver> ReadTables(const std::string& path) {
  const TenonDriver tables = CopyTable(&OpenLibrary(path));
  TORCH_CHECK(tables.name, "it gives no name");
  auto driver = std::make_unique<Driver>();
  driver->name = ValidUtf8(tables.name);
  driver->version = tables.version != nullptr ? ValidUtf8(tables.version) : "";
  driver->path = path;
  driver->abi_minor = tables.abi_minor;
  driver->flags = tables.abi_minor >= 1 ? tables.flags : 0;
  driver->extensions = tables.abi_minor >= 1 ? tables.extensions : nullptr;
  driver->runtime = CopyTable(tables.runtime);
  driver->kernels = CopyTable(tables.kernels);
  driver->collectives = CopyTable(tables.collectives);
  RequireFunctions(*driver);
  DeclineAdditions(driver->kernels, driver->abi_minor);
  return driver;
}

bool StartsLate(const Driver& driver) { return (driver.flags & TENON_DRIVER_STARTS_LATE) != 0; }

void Start(Driver& driver) {
  CheckVisibleDevices();  // A process that may see no device leaves the hardware alone.
  // A thread that waits for the start may hold the GIL, which a check for Ctrl-C would take.
  const SignalScope signals(Signals::kIgnored);
  int32_t count = 0;
  TORCH_CHECK(driver.runtime.start(services, &driver.context, &count) == TENON_OK, TakeFailure());
  TORCH_CHECK(count > 0, "it found no device");
  std::vector<TenonDeviceInfo> devices;
  for (int32_t device = 0; device < std::min(count, kMaxDevices); ++device) {
    TenonDeviceInfo info{.size = sizeof(TenonDeviceInfo)};
    TORCH_CHECK(driver.runtime.device_info(driver.context, device, &info) == TENON_OK,
                TakeFailure());
    TORCH_CHECK(std::has_single_bit(info.alignment), "device ", device, " reports alignment ",
                info.alignment, ", which is not a power of two");
    info.name[sizeof(info.name) - 1] = '\0';
    std::strncpy(info.name, ValidUtf8(info.name).c_str(), sizeof(info.name) - 1);
    // The routes have been chosen without it.
    if (StartsLate(driver)) info.flags &= ~uint64_t{TENON_DEVICE_HOST_ADDRESSABLE};
    devices.push_back(info);
  }
  OfferDevices(std::move(devices));
  CheckVisibleDevices();
}

void Refuse(const std::string& path, const std::exception& error) {
  RefuseDriver(c10::str("the driver ", path, " cannot be used: ", MessageOf(error)));
}

// One thread starts the driver, and the others wait. There is no lock for a child to inherit.
Phase FinishStart() noexcept {
  Phase seen = phase;
  if ((seen == Phase::kAwaited || seen == Phase::kUnchosen) &&
      phase.compare_exchange_strong(seen, Phase::kStarting)) {
    try {
      if (seen == Phase::kAwaited) Start(*loaded);
      loaded->devices = ChooseDevices();
      phase = Phase::kStarted;
    } catch (const std::exception& error) {
      Refuse(loaded->path, error);
      phase = Phase::kUnusable;
    }
    phase.notify_all();
  }
  phase.wait(Phase::kStarting);
  return phase;
}

void AfterForkInChild() {
  ready = false;
  if (used) {
    forked = Forked::kAfterUse;
  } else if (StartsLate(*loaded) && (phase == Phase::kStarting || phase == Phase::kStarted)) {
    forked = Forked::kAfterLateStart;
  } else if (made_threads) {
    forked = Forked::kWithoutThreads;
  }
  // The thread that would finish the start is gone.
  if (phase == Phase::kStarting) phase = Phase::kUnusable;
}

void BeginUse() {
  const std::string unusable =
      c10::str("The ", kTenon, " device cannot be used in a process that was forked after ");
  constexpr char kRemedy[] =
      "Start the process with the 'spawn' method, or keep its tensors on the CPU.";
  TORCH_CHECK(forked != Forked::kAfterUse, unusable, "its parent used it. ", kRemedy);
  TORCH_CHECK(forked != Forked::kAfterLateStart, unusable, "its parent started the ", loaded->name,
              " driver, which does not survive a fork. Any question about the devices starts it, "
              "as torch.",
              kTenon, ".is_available() does, and so does any backward pass. ", kRemedy);
  TORCH_CHECK(FindDriver(), "The ", kTenon, " device is not available: ", WhyNoDriver());
  used = true;
  TORCH_CHECK(forked != Forked::kWithoutThreads || AnswersProbe(*loaded), unusable,
              "its parent imported torch_tenon: the threads of the ", loaded->name,
              " driver are gone, and it has not finished a small copy in ", kProbePatience.count(),
              " s. ", kRemedy, " Or import torch_tenon only after the fork.");
  ready = true;
}

}  // namespace

void LoadDriver(const std::string& path, const TenonCore* core) {
  services = core;
  try {
    // A runtime may make its threads as its library loads.
    const std::set<std::string> earlier_threads = Threads();
    std::unique_ptr<Driver> driver = ReadTables(path);
    if (!StartsLate(*driver)) {
      Start(*driver);
      driver->host_addressable = std::ranges::all_of(AllDevices(), [](const auto& device) {
        return (device.flags & TENON_DEVICE_HOST_ADDRESSABLE) != 0;
      });
    }
    made_threads = !std::ranges::includes(earlier_threads, Threads());
    loaded = driver.release();
  } catch (const c10::Error& error) {
    Refuse(path, error);
    return;
  }
  why_no_driver.clear();
  phase = StartsLate(*loaded) ? Phase::kAwaited : Phase::kUnchosen;
  pthread_atfork(nullptr, nullptr, AfterForkInChild);
}

// The reason may quote a path or a setting, and torch's exceptions take only UTF-8.
void RefuseDriver(const std::string& reason) { why_no_driver = EscapedUtf8(reason); }

const Driver& UseDriver() {
  if (!ready.load(std::memory_order_acquire)) [[unlikely]] {
    BeginUse();
  }
  return *loaded;
}

const Driver* FindDriver() noexcept {
  if (phase == Phase::kStarted) [[likely]] {
    return loaded;
  }
  return FinishStart() == Phase::kStarted ? loaded : nullptr;
}

const Driver* LoadedDriver() noexcept { return loaded; }

bool AwaitsStart() noexcept {
  const Phase now = phase;
  return now == Phase::kAwaited || (now == Phase::kStarting && StartsLate(*loaded));
}

const std::string& WhyNoDriver() noexcept {
  return FindDriver() == nullptr && InBadFork() ? forked_during_start : why_no_driver;
}

bool InBadFork() noexcept {
  return forked == Forked::kAfterUse || forked == Forked::kAfterLateStart;
}

c10::DeviceIndex DeviceCount() noexcept {
  const Driver* driver = FindDriver();
  return driver != nullptr ? static_cast<c10::DeviceIndex>(driver->devices.size()) : 0;
}

}  // namespace tenon
