#include "device/driver/fork_probe.h"

#include <algorithm>
#include <filesystem>
#include <future>
#include <thread>
#include <utility>

#include "device/driver/interrupt.h"
#include "device/driver/visible_devices.h"

namespace tenon {
namespace {

// Straight to the driver, so that a call which never returns holds none of the core's locks.
void CopyOneWord(const Driver& driver) {
  const SignalScope signals(Signals::kIgnored);
  const TenonRuntime& runtime = driver.runtime;
  const int32_t device = DriverIndex(0);
  TenonLaunch launch{
      .size = sizeof(TenonLaunch), .device = device, .label = "a test of the driver after a fork"};
  uintptr_t native = 0;
  if (runtime.stream_create(driver.context, device, 0, &launch.stream, &native) != TENON_OK) return;
  static uint64_t word = 0;
  const TenonBuffer from{
      .size = sizeof(TenonBuffer), .device = TENON_HOST_DEVICE, .address = &word};
  TenonBuffer to{.size = sizeof(TenonBuffer), .device = device};
  const uint64_t bytes = std::max<uint64_t>(driver.devices[0].alignment, sizeof(word));
  if (runtime.allocate(driver.context, device, bytes, &to.memory, &to.address) == TENON_OK) {
    runtime.copy(driver.context, &launch, &to, &from, sizeof(word));
    while (runtime.stream_wait(driver.context, launch.stream, TENON_FOREVER) == TENON_PENDING) {
      std::this_thread::sleep_for(kWaitSlice);
    }
    runtime.release(driver.context, device, to.memory);
  }
  runtime.stream_destroy(driver.context, launch.stream);
}

}  // namespace

std::set<std::string> Threads() {
  std::set<std::string> threads;
  std::error_code error;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task", error)) {
    threads.insert(task.path().filename());
  }
  return threads;
}

bool AnswersProbe(const Driver& driver) {
  static const auto deadline = std::chrono::steady_clock::now() + kProbePatience;
  static const auto* const answer = [&] {
    std::packaged_task<void()> probe([&driver] { CopyOneWord(driver); });
    const auto* future = new std::shared_future<void>(probe.get_future());
    std::thread(std::move(probe)).detach();
    return future;
  }();
  return answer->wait_until(deadline) == std::future_status::ready;
}

}  // namespace tenon
