// A fake of the core, with no torch. It loads a driver and assumes nothing of it beyond the ABI:
// device memory is reached only through copies. What must not fail throws Failure if it does.
#ifndef TENON_SDK_CONFORMANCE_FAKE_CORE_H_
#define TENON_SDK_CONFORMANCE_FAKE_CORE_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "tenon/driver.h"

// Keys are files in a fresh folder, so that threads and forked processes can both share it.
struct TenonStore {
  TenonStore();
  TenonStore(const TenonStore&) = delete;
  ~TenonStore();
  std::string folder;
};

namespace tenon::conformance {

struct Failure : std::runtime_error {
  explicit Failure(const std::string& what, const char* rule = nullptr)
      : std::runtime_error(what), rule(rule) {}
  const char* rule;  // One of rules.h, if the failure shows which was broken.
};

const TenonCore* FakeCore();
// The message of this thread's latest failure.
std::string& LastError();
// What core->interrupted() answers.
extern std::atomic<bool> interrupt_requested;
// What core->portable_kernels() answers, if it is set.
extern const TenonKernels* (*lend_kernels)();

const TenonDriver& OpenDriver(const std::string& path);
std::string Describe(TenonStatus status);
void Require(TenonStatus status, std::string_view call);

// A started driver. One may exist at a time. It releases what was made through it.
class Driver {
 public:
  explicit Driver(const TenonDriver& tables, const TenonCore* core = FakeCore());
  ~Driver();

  TenonDeviceInfo Info(int32_t device = 0) const;
  uint64_t FreeMemory(int32_t device = 0) const;
  TenonBuffer Allocate(uint64_t bytes, int32_t device = 0);
  // Ahead of the driver's end.
  void Release(const TenonBuffer& buffer);
  // A launch on a new stream.
  TenonLaunch NewLaunch(int32_t device = 0, int32_t priority = 0);
  TenonEvent* NewEvent(bool timed = false, int32_t device = 0);
  void Record(TenonEvent* event, const TenonLaunch& launch) const;
  // Makes the stream wait for the event.
  void QueueWait(const TenonLaunch& launch, TenonEvent* event) const;
  // Also releases the scratch memory that this thread's calls took for the stream.
  TenonStatus Wait(const TenonLaunch& launch, int64_t timeout_ns = TENON_FOREVER);
  TenonBuffer Scratch(const TenonLaunch& launch, uint64_t bytes);

  // For kernels that are not the driver's. Wait then gives what `late_failure` does.
  void ReplaceKernels(const TenonKernels& others, TenonStatus (*late_failure)(TenonStream*));
  bool has_own_kernels() const { return late_failure_ == nullptr; }

  void Copy(const TenonLaunch& launch, const TenonBuffer& to, const TenonBuffer& from,
            uint64_t bytes) const;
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

  const TenonDriver& tables;
  // Full-size copies. What the driver lacks is null.
  const TenonRuntime* const runtime = &runtime_;
  const TenonKernels* const kernels = &kernels_;
  const TenonCollectives* const collectives = &collectives_;
  TenonContext* context = nullptr;
  int32_t device_count = 0;

 private:
  struct ScratchBlock {
    TenonBuffer buffer;
    TenonStream* stream;
    std::thread::id thread;
  };

  TenonRuntime runtime_{};
  TenonKernels kernels_{};
  TenonCollectives collectives_{};
  TenonStatus (*late_failure_)(TenonStream*) = nullptr;
  std::mutex mutex_;
  std::vector<TenonLaunch> launches_;
  std::vector<TenonEvent*> events_;
  std::vector<TenonBuffer> buffers_;
  std::vector<ScratchBlock> scratch_;
};

TenonBuffer HostBuffer(const void* address);
TenonBuffer Offset(TenonBuffer buffer, uint64_t bytes);

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_FAKE_CORE_H_
