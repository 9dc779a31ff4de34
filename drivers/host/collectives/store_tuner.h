// Chooses between ordinary and non-temporal stores for filling the slots, by timing both.
//
// Ordinary ones are twice as fast between cores that share a cache, and half as fast between those
// that do not, as on most of AMD's processors. A virtual machine is not told which it has, and its
// cores may move. The choice changes no result, and the ranks need not agree on it.
#ifndef TENON_DRIVERS_HOST_COLLECTIVES_STORE_TUNER_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_STORE_TUNER_H_

#include <algorithm>
#include <cstdint>

namespace tenon::host {

class StoreTuner {
 public:
  // Each period starts with a trial of each way. A trial's best call counts, since its first finds
  // the caches as the other way left them, and any may be interrupted.
  static constexpr uint64_t kTrialCalls = 3, kPeriod = 256;

  // For the next call.
  bool streams() const {
    const uint64_t trial = calls_ / kTrialCalls;
    return trial < 2 ? trial == 1 : least_[1] < least_[0];
  }

  // What that call cost.
  void Record(double cost) {
    if (const uint64_t trial = calls_ / kTrialCalls; trial < 2) {
      least_[trial] = calls_ % kTrialCalls == 0 ? cost : std::min(least_[trial], cost);
    }
    calls_ = (calls_ + 1) % kPeriod;
  }

 private:
  uint64_t calls_ = 0;
  double least_[2] = {};
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_STORE_TUNER_H_
