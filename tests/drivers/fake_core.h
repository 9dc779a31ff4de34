// A small stand-in for the core, which loads a driver with dlopen and assumes nothing of it beyond
// the ABI: device memory is reached only through copies.
#ifndef TENON_TESTS_DRIVERS_FAKE_CORE_H_
#define TENON_TESTS_DRIVERS_FAKE_CORE_H_

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tenon/driver.h"

// Keys are files in a fresh folder, so that threads and processes can both share it.
struct TenonStore {
  TenonStore();
  ~TenonStore();
  std::string folder;
};

namespace tenon::testing {

const TenonCore* FakeCore();
// The message of this thread's latest failure.
const std::string& LastError();
// What core->interrupted() answers.
extern std::atomic<bool> interrupt_requested;

// The tables of the library that TENON_TEST_DRIVER names.
const TenonDriver& LoadDriver();

::testing::AssertionResult Ok(TenonStatus status);
// Whether `status` is `expected`, with a message that holds each of `parts`.
::testing::AssertionResult Fails(TenonStatus status, TenonStatus expected,
                                 const std::vector<std::string>& parts);

// Sets an environment variable, or with null unsets it, until the end of the scope.
class ScopedSetting {
 public:
  ScopedSetting(const char* name, const char* value);
  ~ScopedSetting();

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

// A started driver. One may exist at a time. It releases what was made through it.
class Driver {
 public:
  Driver();
  ~Driver();

  TenonBuffer Allocate(uint64_t bytes, int32_t device = 0);
  // A launch on a new stream.
  TenonLaunch NewLaunch(int32_t device = 0);
  TenonEvent* NewEvent(bool timed = false, int32_t device = 0);
  TenonStatus Wait(const TenonLaunch& launch, int64_t timeout_ns = TENON_FOREVER) const {
    return runtime->stream_wait(context, launch.stream, timeout_ns);
  }

  // These wait for the stream.
  void Write(const TenonLaunch& launch, const TenonBuffer& to, const void* from, uint64_t bytes);
  void Read(const TenonLaunch& launch, void* to, const TenonBuffer& from, uint64_t bytes);
  template <typename T>
  TenonBuffer Upload(const TenonLaunch& launch, const std::vector<T>& values) {
    const TenonBuffer buffer = Allocate(values.size() * sizeof(T), launch.device);
    Write(launch, buffer, values.data(), values.size() * sizeof(T));
    return buffer;
  }
  template <typename T>
  std::vector<T> Download(const TenonLaunch& launch, const TenonBuffer& from, size_t count) {
    std::vector<T> values(count);
    Read(launch, values.data(), from, count * sizeof(T));
    return values;
  }

  const TenonRuntime* runtime;
  const TenonKernels* kernels;
  const TenonCollectives* collectives;
  TenonContext* context = nullptr;
  int32_t device_count = 0;
};

TenonBuffer HostBuffer(const void* address);
TenonBuffer Offset(TenonBuffer buffer, uint64_t bytes);

// Between doubles and the bytes of a real dtype, by plain arithmetic that shares no code with a
// driver. Floats round to nearest even, and integers wrap.
std::vector<char> Encode(const std::vector<double>& values, TenonDtype dtype);
std::vector<double> Decode(const std::vector<char>& bytes, TenonDtype dtype);

}  // namespace tenon::testing

#endif  // TENON_TESTS_DRIVERS_FAKE_CORE_H_
