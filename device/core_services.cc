#include "device/core_services.h"

#include <ATen/Parallel.h>
#include <c10/util/Logging.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "device/driver/errors.h"
#include "device/driver/text.h"
#include "device/memory/allocator.h"
#include "device/memory/segments.h"
#include "device/stream/driver_wait.h"

namespace tenon {
namespace {

thread_local ScratchScope* scratch_scope = nullptr;
const TenonKernels* (*find_lent_kernels)() = nullptr;

// No exception may cross into the driver.
template <typename Body>
TenonStatus Guarded(Body body) noexcept {
  try {
    body();
    return TENON_OK;
  } catch (const c10::OutOfMemoryError& error) {
    SetFailure(error.msg());
    return TENON_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    SetFailure(MessageOf(error));
  }
  return TENON_FAILED;
}

// NOLINTNEXTLINE(modernize-avoid-variadic-functions): the ABI is C.
TenonStatus Fail(TenonStatus status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char* message = nullptr;
  if (vasprintf(&message, format, arguments) >= 0) {
    // A failure to start may quote a setting. It keeps its bytes, for the loader to escape.
    const bool starting = LoadedDriver() == nullptr || AwaitsStart();
    SetFailure(starting ? message : ValidUtf8(message));
    std::free(message);
  }
  va_end(arguments);
  return status;
}

void Log(int32_t level, const char* message) {
  if (level >= TENON_LOG_WARNING) {
    TORCH_WARN(ValidUtf8(message));
  } else {
    LOG(INFO) << message;
  }
}

TenonStatus Scratch(const TenonLaunch* /*launch*/, uint64_t bytes, TenonBuffer* out) {
  return Guarded([&] {
    TORCH_CHECK(scratch_scope, "scratch was called outside a kernel or collective call");
    const TenonBuffer buffer = scratch_scope->Take(bytes);
    // The driver's struct may be an older, shorter one.
    const size_t size = out->size;
    TORCH_CHECK(size >= sizeof(size), "scratch needs the size of its TenonBuffer to be set");
    std::memcpy(out, &buffer, std::min(size, sizeof(buffer)));
    out->size = size;
  });
}

void ParallelFor(int64_t count, int64_t grain, void (*body)(void*, int64_t, int64_t),
                 void* argument) {
  at::parallel_for(0, count, std::max<int64_t>(grain, 1),
                   [&](int64_t begin, int64_t end) { body(argument, begin, end); });
}

TenonStatus StoreSet(TenonStore* store, const char* key, const void* value, size_t length) {
  return Guarded([&] { store->Set(key, std::string(static_cast<const char*>(value), length)); });
}

TenonStatus StoreGet(TenonStore* store, const char* key, void* value, size_t capacity,
                     size_t* length) {
  return Guarded([&] {
    const std::string found = store->Get(key);
    found.copy(static_cast<char*>(value), capacity);
    *length = found.size();
  });
}

const TenonKernels* LentKernels() {
  const TenonKernels* kernels = nullptr;
  if (find_lent_kernels != nullptr) Guarded([&] { kernels = find_lent_kernels(); });
  return kernels;
}

}  // namespace

void LendKernels(const TenonKernels* (*find)()) { find_lent_kernels = find; }

const TenonCore* CoreServices() {
  static constexpr TenonCore kCore{
      .size = sizeof(TenonCore),
      .abi_minor = TENON_ABI_MINOR,
      .fail = Fail,
      .log = Log,
      .interrupted = []() -> int32_t { return InterruptedInDriver(); },
      .scratch = Scratch,
      .parallel_for = ParallelFor,
      .thread_count = []() -> int32_t { return at::get_num_threads(); },
      .store_set = StoreSet,
      .store_get = StoreGet,
      .portable_kernels = LentKernels};
  return &kCore;
}

ScratchScope::ScratchScope(Stream stream)
    : stream_(stream), outer_(std::exchange(scratch_scope, this)) {}

ScratchScope::~ScratchScope() { scratch_scope = outer_; }

TenonBuffer ScratchScope::Take(size_t bytes) {
  blocks_.push_back(Allocate(bytes, stream_));
  return Locate(stream_.device(), blocks_.back().get(), bytes);
}

}  // namespace tenon
