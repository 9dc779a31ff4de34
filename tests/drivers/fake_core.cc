#include "tests/drivers/fake_core.h"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdarg>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "drivers/common/dtypes.h"

TenonStore::TenonStore() : folder(::testing::TempDir() + "storeXXXXXX") {
  if (mkdtemp(folder.data()) == nullptr) throw std::runtime_error("cannot make " + folder);
}

TenonStore::~TenonStore() { std::filesystem::remove_all(folder); }

namespace tenon::testing {

std::atomic<bool> interrupt_requested = false;

namespace {

thread_local std::string last_error;
Driver* current_driver = nullptr;
std::mutex cleanups_mutex;
std::vector<std::function<void()>> cleanups;

void AtStop(std::function<void()> cleanup) {
  const std::lock_guard lock(cleanups_mutex);
  cleanups.push_back(std::move(cleanup));
}

void Require(TenonStatus status) {
  if (status != TENON_OK) throw std::runtime_error("the driver failed: " + last_error);
}

TenonStatus Fail(TenonStatus status, const char* format, ...) {
  char text[2048];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof(text), format, arguments);
  va_end(arguments);
  last_error = text;
  return status;
}

TenonStatus Scratch(const TenonLaunch* launch, uint64_t bytes, TenonBuffer* out) {
  *out = current_driver->Allocate(bytes, launch->device);
  return TENON_OK;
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
  std::filesystem::rename(path + "~", path);
  return TENON_OK;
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
  return Fail(TENON_TIMED_OUT, "no rank set %s", key);
}

struct HalfFormat {
  int fraction_bits, bias;
};

HalfFormat FormatOf(TenonDtype dtype) {
  return dtype == TENON_FLOAT16 ? HalfFormat{10, 15} : HalfFormat{7, 127};
}

uint16_t EncodeHalf(double value, HalfFormat format) {
  const auto [bits, bias] = format;
  const int64_t infinity = (2 * bias + 1) << bits, sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return 0x7fff;
  if (std::isinf(value)) return sign | infinity;
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  const int64_t steps = std::llrint(std::ldexp(std::abs(value), bits - exponent));
  return sign | std::min(infinity, (int64_t{exponent + bias - 1} << bits) + steps);
}

double DecodeHalf(uint16_t code, HalfFormat format) {
  const auto [bits, bias] = format;
  const int exponent = (code & 0x7fff) >> bits, fraction = code & ((1 << bits) - 1);
  const double sign = code & 0x8000 ? -1 : 1;
  if (exponent == 2 * bias + 1) return fraction != 0 ? NAN : sign * INFINITY;
  if (exponent == 0) return sign * std::ldexp(fraction, 1 - bias - bits);
  return sign * std::ldexp(fraction + (1 << bits), exponent - bias - bits);
}

template <typename T>
T Load(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

double DecodeOne(const char* bytes, TenonDtype dtype) {
  if (drivers::IsHalf(dtype)) return DecodeHalf(Load<uint16_t>(bytes), FormatOf(dtype));
  if (dtype == TENON_FLOAT32) return Load<float>(bytes);
  if (dtype == TENON_FLOAT64) return Load<double>(bytes);
  if (dtype == TENON_INT64) return Load<int64_t>(bytes);
  if (dtype == TENON_INT32) return Load<int32_t>(bytes);
  if (dtype == TENON_INT16) return Load<int16_t>(bytes);
  return dtype == TENON_INT8 ? Load<int8_t>(bytes) : Load<uint8_t>(bytes);
}

}  // namespace

const TenonCore* FakeCore() {
  static constexpr TenonCore kCore = {
      .size = sizeof(TenonCore),
      .abi_minor = TENON_ABI_MINOR,
      .fail = Fail,
      .log = [](int32_t, const char* message) { std::fprintf(stderr, "driver: %s\n", message); },
      .interrupted = []() -> int32_t { return interrupt_requested; },
      .scratch = Scratch,
      .parallel_for = ParallelFor,
      .thread_count = [] { return 2; },
      .store_set = StoreSet,
      .store_get = StoreGet,
  };
  return &kCore;
}

const std::string& LastError() { return last_error; }

const TenonDriver& LoadDriver() {
  const char* path = std::getenv("TENON_TEST_DRIVER");
  if (path == nullptr) throw std::runtime_error("TENON_TEST_DRIVER must name a driver's library");
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return *reinterpret_cast<decltype(&tenon_driver)>(dlsym(library, "tenon_driver"))();
}

::testing::AssertionResult Ok(TenonStatus status) {
  if (status == TENON_OK) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "status " << status << ": " << last_error;
}

::testing::AssertionResult Fails(TenonStatus status, TenonStatus expected,
                                 const std::vector<std::string>& parts) {
  const auto named = [](const auto& part) { return last_error.find(part) != std::string::npos; };
  if (status == expected && std::ranges::all_of(parts, named)) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "status " << status << ": " << last_error;
}

ScopedSetting::ScopedSetting(const char* name, const char* value) : name_(name) {
  if (const char* previous = std::getenv(name)) previous_ = previous;
  value != nullptr ? setenv(name, value, 1) : unsetenv(name);
}

ScopedSetting::~ScopedSetting() {
  previous_ ? setenv(name_, previous_->c_str(), 1) : unsetenv(name_);
}

Driver::Driver() {
  const TenonDriver& tables = LoadDriver();
  runtime = tables.runtime;
  kernels = tables.kernels;
  collectives = tables.collectives;
  Require(runtime->start(FakeCore(), &context, &device_count));
  current_driver = this;
}

Driver::~Driver() {
  for (const auto& cleanup : cleanups) cleanup();
  cleanups.clear();
  EXPECT_TRUE(Ok(runtime->stop(context)));
}

TenonBuffer Driver::Allocate(uint64_t bytes, int32_t device) {
  TenonBuffer buffer{sizeof(TenonBuffer), device};
  Require(runtime->allocate(context, device, std::max<uint64_t>(bytes, 1), &buffer.memory,
                            &buffer.address));
  AtStop([=, this] { EXPECT_TRUE(Ok(runtime->release(context, device, buffer.memory))); });
  return buffer;
}

TenonLaunch Driver::NewLaunch(int32_t device) {
  TenonLaunch launch{sizeof(TenonLaunch), device, nullptr, "test"};
  uintptr_t native = 0;
  Require(runtime->stream_create(context, device, 0, &launch.stream, &native));
  // First, so that no work is left to use what the other cleanups release.
  const std::lock_guard lock(cleanups_mutex);
  cleanups.insert(cleanups.begin(), [=, this] {
    Wait(launch);
    EXPECT_TRUE(Ok(runtime->stream_destroy(context, launch.stream)));
  });
  return launch;
}

TenonEvent* Driver::NewEvent(bool timed, int32_t device) {
  TenonEvent* event = nullptr;
  Require(runtime->event_create(context, device, timed, &event));
  AtStop([=, this] { EXPECT_TRUE(Ok(runtime->event_destroy(context, event))); });
  return event;
}

void Driver::Write(const TenonLaunch& launch, const TenonBuffer& to, const void* from,
                   uint64_t bytes) {
  const TenonBuffer host = HostBuffer(from);
  Require(runtime->copy(context, &launch, &to, &host, bytes));
  Require(Wait(launch));
}

void Driver::Read(const TenonLaunch& launch, void* to, const TenonBuffer& from, uint64_t bytes) {
  const TenonBuffer host = HostBuffer(to);
  Require(runtime->copy(context, &launch, &host, &from, bytes));
  Require(Wait(launch));
}

TenonBuffer HostBuffer(const void* address) {
  return {sizeof(TenonBuffer), TENON_HOST_DEVICE, nullptr, 0, const_cast<void*>(address)};
}

TenonBuffer Offset(TenonBuffer buffer, uint64_t bytes) {
  buffer.offset += bytes;
  if (buffer.address != nullptr) buffer.address = static_cast<char*>(buffer.address) + bytes;
  return buffer;
}

std::vector<char> Encode(const std::vector<double>& values, TenonDtype dtype) {
  const int64_t size = drivers::ElementSize(dtype);
  std::vector<char> bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) {
    const auto store = [&](auto value) {
      std::memcpy(&bytes[i * size], &value, std::min<size_t>(size, sizeof(value)));
    };
    if (drivers::IsHalf(dtype)) {
      store(EncodeHalf(values[i], FormatOf(dtype)));
    } else if (dtype == TENON_FLOAT32) {
      store(static_cast<float>(values[i]));
    } else if (dtype == TENON_FLOAT64) {
      store(values[i]);
    } else {
      store(static_cast<int64_t>(values[i]));
    }
  }
  return bytes;
}

std::vector<double> Decode(const std::vector<char>& bytes, TenonDtype dtype) {
  const int64_t size = drivers::ElementSize(dtype);
  std::vector<double> values(bytes.size() / size);
  for (size_t i = 0; i < values.size(); ++i) values[i] = DecodeOne(&bytes[i * size], dtype);
  return values;
}

}  // namespace tenon::testing
