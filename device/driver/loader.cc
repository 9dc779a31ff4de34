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
#include "device/driver/text.h"
#include "sdk/library_file.h"

namespace tenon {
namespace {

const Driver* loaded = nullptr;
std::string& why_no_driver = *new std::string("no driver has been loaded");
std::atomic<bool> used{false};
bool bad_fork = false;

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
  auto entry = reinterpret_cast<decltype(&tenon_driver)>(dlsym(library, "tenon_driver"));
  TORCH_CHECK(entry, "it is not a Tenon driver: it exports no tenon_driver(). Set TENON_DRIVER to ",
              "a driver");
  const TenonDriver* tables = entry();
  TORCH_CHECK(tables, "its tenon_driver() returned NULL");
  TORCH_CHECK(tables->abi_major == TENON_ABI_MAJOR, "it was built for ABI major ",
              tables->abi_major, ", and this Tenon speaks major ", TENON_ABI_MAJOR,
              ". Rebuild it against this Tenon's header");
  return *tables;
}

std::unique_ptr<Driver> Start(const std::string& path, const TenonCore* core) {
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

  int32_t count = 0;
  TORCH_CHECK(driver->runtime.start(core, &driver->context, &count) == TENON_OK, TakeFailure());
  TORCH_CHECK(count > 0, "it found no device");
  driver->host_addressable = true;
  for (int32_t device = 0; device < std::min(count, kMaxDevices); ++device) {
    TenonDeviceInfo info{.size = sizeof(TenonDeviceInfo)};
    TORCH_CHECK(driver->runtime.device_info(driver->context, device, &info) == TENON_OK,
                TakeFailure());
    TORCH_CHECK(std::has_single_bit(info.alignment), "device ", device, " reports alignment ",
                info.alignment, ", which is not a power of two");
    info.name[sizeof(info.name) - 1] = '\0';
    std::strncpy(info.name, ValidUtf8(info.name).c_str(), sizeof(info.name) - 1);
    driver->host_addressable &= (info.flags & TENON_DEVICE_HOST_ADDRESSABLE) != 0;
    driver->devices.push_back(info);
  }
  return driver;
}

}  // namespace

void LoadDriver(const std::string& path, const TenonCore* core) {
  try {
    loaded = Start(path, core).release();
  } catch (const c10::Error& error) {
    RefuseDriver(c10::str("the driver ", path, " cannot be used: ", error.msg()));
    return;
  }
  why_no_driver.clear();
  pthread_atfork(nullptr, nullptr, [] { bad_fork = used.load(); });
}

void RefuseDriver(const std::string& reason) { why_no_driver = reason; }

const Driver& UseDriver() {
  TORCH_CHECK(loaded, "The tenon device is not available: ", why_no_driver);
  TORCH_CHECK(!bad_fork,
              "The tenon device cannot be used in a process that was forked after its parent used "
              "it. Start the process with the 'spawn' method, or keep its tensors on the CPU.");
  if (!used.load(std::memory_order_relaxed)) used.store(true);
  return *loaded;
}

const Driver* FindDriver() noexcept { return loaded; }
const Driver* LoadedDriver() noexcept { return loaded; }
bool AwaitsStart() noexcept { return false; }
const std::string& WhyNoDriver() noexcept { return why_no_driver; }
bool InBadFork() noexcept { return bad_fork; }

c10::DeviceIndex DeviceCount() noexcept {
  return loaded != nullptr ? static_cast<c10::DeviceIndex>(loaded->devices.size()) : 0;
}

}  // namespace tenon
