#include "sdk/conformance/fake_core.h"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdarg>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <utility>

#include "sdk/library_file.h"

TenonStore::TenonStore() : folder(std::filesystem::temp_directory_path() / "tenon-XXXXXX") {
  if (mkdtemp(folder.data()) == nullptr) throw std::runtime_error("cannot make " + folder);
}

TenonStore::~TenonStore() {
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
}

namespace tenon::conformance {

std::atomic<bool> interrupt_requested = false;

namespace {

Driver* current_driver = nullptr;

TenonStatus RecordFailure(TenonStatus status, const char* format, ...) {
  char text[2048];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof(text), format, arguments);
  va_end(arguments);
  LastError() = text;
  return status;
}

TenonStatus AllocateScratch(const TenonLaunch* launch, uint64_t bytes, TenonBuffer* out) {
  if (out->size < sizeof(size_t)) {
    return RecordFailure(TENON_FAILED, "scratch needs the size of its TenonBuffer to be set");
  }
  try {
    *out = current_driver->Scratch(*launch, bytes);
    return TENON_OK;
  } catch (const Failure& error) {
    return RecordFailure(TENON_OUT_OF_MEMORY, "%s", error.what());
  }
}

void ParallelFor(int64_t count, int64_t grain, void (*body)(void*, int64_t, int64_t),
                 void* argument) {
  if (count < 2 * std::max<int64_t>(grain, 1)) return body(argument, 0, count);
  const std::jthread other(body, argument, count / 2, count);
  body(argument, 0, count / 2);
}

std::string PathOf(const TenonStore* store, std::string key) {
  std::ranges::replace(key, '/', '|');
  return store->folder + "/" + key;
}

TenonStatus StoreSet(TenonStore* store, const char* key, const void* value, size_t length) {
  const std::string path = PathOf(store, key);
  std::ofstream(path + "~").write(static_cast<const char*>(value), length);
  if (std::rename((path + "~").c_str(), path.c_str()) == 0) return TENON_OK;
  return RecordFailure(TENON_FAILED, "cannot write %s", path.c_str());
}

TenonStatus StoreGet(TenonStore* store, const char* key, void* value, size_t capacity,
                     size_t* length) {
  for (int attempt = 0; attempt < 30'000; ++attempt) {
    if (std::ifstream file(PathOf(store, key)); file) {
      const std::string text(std::istreambuf_iterator<char>(file), {});
      *length = text.size();
      text.copy(static_cast<char*>(value), capacity);
      return TENON_OK;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return RecordFailure(TENON_TIMED_OUT, "no rank set %s", key);
}

template <typename Table>
void CopyTable(const Table* theirs, Table& ours, const std::string& name) {
  if (theirs == nullptr) return;
  if (theirs->size < sizeof(size_t) || theirs->size % sizeof(void*) != 0) {
    throw Failure("the " + name + " table's `size` is not the size of its struct", "growth.size");
  }
  std::memcpy(&ours, theirs, std::min(theirs->size, sizeof(ours)));
}

}  // namespace

const TenonKernels* (*lend_kernels)() = nullptr;

const TenonCore* FakeCore() {
  static constexpr TenonCore kCore = {
      .size = sizeof(TenonCore),
      .abi_minor = TENON_ABI_MINOR,
      .fail = RecordFailure,
      .log =
          [](int32_t level, const char* message) {
            if (level >= TENON_LOG_WARNING) std::fprintf(stderr, "driver: %s\n", message);
          },
      .interrupted = []() -> int32_t { return interrupt_requested; },
      .scratch = AllocateScratch,
      .parallel_for = ParallelFor,
      .thread_count = [] { return 2; },
      .store_set = StoreSet,
      .store_get = StoreGet,
      .portable_kernels = [] { return lend_kernels != nullptr ? lend_kernels() : nullptr; },
  };
  return &kCore;
}

std::string& LastError() {
  thread_local std::string message;
  return message;
}

const TenonDriver& OpenDriver(const std::string& path) {
  if (const std::string why = WhyTruncated(path); !why.empty()) {
    throw Failure(path + ": " + why);
  }
  void* library = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Failure(dlerror());
  const auto entry = reinterpret_cast<decltype(&tenon_driver)>(FindEntryPoint(library));
  if (entry == nullptr) throw Failure(path + " exports no tenon_driver()");
  const TenonDriver* tables = entry();
  if (tables == nullptr) throw Failure("tenon_driver() returned NULL");
  if (tables->abi_major != TENON_ABI_MAJOR) {
    throw Failure("the driver is for ABI major " + std::to_string(tables->abi_major) +
                  ", and this tool for " + std::to_string(TENON_ABI_MAJOR));
  }
  return *tables;
}

std::string Describe(TenonStatus status) {
  constexpr const char* kNames[] = {"OK",      "PENDING",   "DECLINED",  "OUT_OF_MEMORY",
                                    "INVALID", "BAD_INDEX", "TIMED_OUT", "INTERRUPTED",
                                    "FAILED"};
  if (status < 0 || status >= std::ssize(kNames)) return "status " + std::to_string(status);
  std::string name = std::string("TENON_") + kNames[status];
  if (status <= TENON_PENDING) return name;
  return name + " (" + (LastError().empty() ? "with no message" : LastError()) + ")";
}

void Require(TenonStatus status, std::string_view call) {
  if (status != TENON_OK) throw Failure(std::string(call) + " gave " + Describe(status));
}

Driver::Driver(const TenonDriver& tables, const TenonCore* core) : tables(tables) {
  CopyTable(tables.runtime, runtime_, "runtime");
  CopyTable(tables.kernels, kernels_, "kernels");
  CopyTable(tables.collectives, collectives_, "collectives");
  if (runtime->start == nullptr)
    throw Failure("the runtime table has no `start`", "driver.required");
  const TenonStatus status = runtime->start(core, &context, &device_count);
  if (status != TENON_OK) throw Failure("start gave " + Describe(status), "driver.start");
  current_driver = this;
}

// A driver that cannot stop ends the process, with the reason.
Driver::~Driver() {  // NOLINT(bugprone-exception-escape)
  for (const TenonLaunch& launch : launches_) Wait(launch);
  for (const TenonLaunch& launch : launches_) {
    Require(runtime->stream_destroy(context, launch.stream), "stream_destroy");
  }
  for (TenonEvent* event : events_)
    Require(runtime->event_destroy(context, event), "event_destroy");
  while (!buffers_.empty()) Release(TenonBuffer(buffers_.back()));
  Require(runtime->stop(context), "stop");
}

TenonDeviceInfo Driver::Info(int32_t device) const {
  TenonDeviceInfo info{sizeof(TenonDeviceInfo)};
  Require(runtime->device_info(context, device, &info), "device_info");
  return info;
}

uint64_t Driver::FreeMemory(int32_t device) const {
  uint64_t bytes = 0;
  Require(runtime->free_memory(context, device, &bytes), "free_memory");
  return bytes;
}

TenonBuffer Driver::Allocate(uint64_t bytes, int32_t device) {
  TenonBuffer buffer{sizeof(TenonBuffer), device};
  Require(runtime->allocate(context, device, std::max<uint64_t>(bytes, 1), &buffer.memory,
                            &buffer.address),
          "allocate");
  if (buffer.memory == nullptr) throw Failure("allocate gave a NULL handle", "handles.not_null");
  const std::lock_guard lock(mutex_);
  return buffers_.emplace_back(buffer);
}

void Driver::Release(const TenonBuffer& buffer) {
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(buffers_, [&](const TenonBuffer& held) { return held.memory == buffer.memory; });
  }
  Require(runtime->release(context, buffer.device, buffer.memory), "release");
}

TenonLaunch Driver::NewLaunch(int32_t device, int32_t priority) {
  TenonLaunch launch{sizeof(TenonLaunch), device, nullptr, "test"};
  uintptr_t native = 0;
  Require(runtime->stream_create(context, device, priority, &launch.stream, &native),
          "stream_create");
  if (launch.stream == nullptr)
    throw Failure("stream_create gave a NULL handle", "handles.not_null");
  const std::lock_guard lock(mutex_);
  return launches_.emplace_back(launch);
}

TenonEvent* Driver::NewEvent(bool timed, int32_t device) {
  TenonEvent* event = nullptr;
  Require(runtime->event_create(context, device, timed, &event), "event_create");
  if (event == nullptr) throw Failure("event_create gave a NULL handle", "handles.not_null");
  const std::lock_guard lock(mutex_);
  return events_.emplace_back(event);
}

void Driver::Record(TenonEvent* event, const TenonLaunch& launch) const {
  Require(runtime->event_record(context, event, launch.stream), "event_record");
}

void Driver::QueueWait(const TenonLaunch& launch, TenonEvent* event) const {
  Require(runtime->stream_wait_event(context, launch.stream, event), "stream_wait_event");
}

TenonStatus Driver::Wait(const TenonLaunch& launch, int64_t timeout_ns) {
  const TenonStatus status = runtime->stream_wait(context, launch.stream, timeout_ns);
  if (status != TENON_OK) return status;
  std::vector<TenonBuffer> passed;
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(scratch_, [&](const ScratchBlock& block) {
      const bool due = block.stream == launch.stream && block.thread == std::this_thread::get_id();
      if (due) passed.push_back(block.buffer);
      return due;
    });
  }
  for (const TenonBuffer& buffer : passed) Release(buffer);
  return late_failure_ != nullptr ? late_failure_(launch.stream) : TENON_OK;
}

void Driver::ReplaceKernels(const TenonKernels& others, TenonStatus (*late_failure)(TenonStream*)) {
  kernels_ = others;
  late_failure_ = late_failure;
}

TenonBuffer Driver::Scratch(const TenonLaunch& launch, uint64_t bytes) {
  const TenonBuffer buffer = Allocate(bytes, launch.device);
  const std::lock_guard lock(mutex_);
  scratch_.push_back({buffer, launch.stream, std::this_thread::get_id()});
  return buffer;
}

void Driver::Copy(const TenonLaunch& launch, const TenonBuffer& to, const TenonBuffer& from,
                  uint64_t bytes) const {
  Require(runtime->copy(context, &launch, &to, &from, bytes), "copy");
}

void Driver::Write(const TenonLaunch& launch, const TenonBuffer& to, const void* from,
                   uint64_t bytes) {
  Copy(launch, to, HostBuffer(from), bytes);
  Require(Wait(launch), "stream_wait");
}

void Driver::Read(const TenonLaunch& launch, void* to, const TenonBuffer& from, uint64_t bytes) {
  Copy(launch, HostBuffer(to), from, bytes);
  Require(Wait(launch), "stream_wait");
}

TenonBuffer HostBuffer(const void* address) {
  return {sizeof(TenonBuffer), TENON_HOST_DEVICE, nullptr, 0, const_cast<void*>(address)};
}

TenonBuffer Offset(TenonBuffer buffer, uint64_t bytes) {
  buffer.offset += bytes;
  if (buffer.address != nullptr) buffer.address = static_cast<char*>(buffer.address) + bytes;
  return buffer;
}

}  // namespace tenon::conformance
