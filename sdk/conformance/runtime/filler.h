// Keeps a stream busy, so that what fails to wait for it shows.
#ifndef TENON_SDK_CONFORMANCE_RUNTIME_FILLER_H_
#define TENON_SDK_CONFORMANCE_RUNTIME_FILLER_H_

#include "sdk/conformance/check.h"

namespace tenon::conformance {

// It copies within the device, since a runtime may wait for the stream when it copies from ordinary
// host memory.
class Filler {
 public:
  Filler(Driver& driver, const TenonLaunch& launch)
      : driver_(driver), launch_(launch), memory_(driver.Allocate(2 * kBytes, launch.device)) {
    double least = 1;
    for (int round = 0; round < 3; ++round) {
      const auto start = Clock::now();
      Queue();
      Require(driver.Wait(launch), "stream_wait");
      least = std::min(least, SecondsSince(start));
    }
    // A runtime may make the host wait once a stream has some thousand calls.
    copies_ = static_cast<int>(std::clamp(0.03 / least, 8.0, 400.0));
  }

  // About 30 ms of work.
  void Queue() const {
    for (int i = 0; i < copies_; ++i)
      driver_.Copy(launch_, Offset(memory_, kBytes), memory_, kBytes);
  }

 private:
  static constexpr uint64_t kBytes = 8 << 20;
  Driver& driver_;
  const TenonLaunch launch_;
  const TenonBuffer memory_;
  int copies_ = 1;
};

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_RUNTIME_FILLER_H_
