#include "profiler/timers.h"

#include <c10/core/DeviceGuard.h>
#include <torch/csrc/profiler/stubs/base.h>

#include <cmath>
#include <map>
#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "device/driver/current_device.h"
#include "device/stream/event.h"
#include "device/stream/stream.h"

namespace tenon {
namespace {

// A point on a stream. The host's clock stands in where the driver cannot time events.
class Mark {
 public:
  explicit Mark(Stream stream) { event_.Record(stream); }

  int64_t NanosecondsUntil(const Mark& end) const {
    if (UseDriver().runtime.event_elapsed == nullptr) return end.host_time_ - host_time_;
    event_.Synchronize();
    end.event_.Synchronize();
    return std::llround(event_.MillisecondsUntil(end.event_) * 1e6);
  }

 private:
  Event event_{UseDriver().runtime.event_elapsed ? Event::Timing::kOn : Event::Timing::kOff};
  int64_t host_time_ = c10::getTime();
};

class DdpTimer final : public c10d::Timer {
 public:
  explicit DdpTimer(c10::Device device) : device_(device.index()) {}

  void record(Event point) override {
    Timer::record(point);
    marks_.insert_or_assign(point, Mark(Stream::Current(device_)));
  }

  std::optional<int64_t> measureDifference(Event start, Event end) override {
    if (!marks_.contains(start) || !marks_.contains(end)) return std::nullopt;
    const int64_t time = marks_.at(start).NanosecondsUntil(marks_.at(end));
    // After a forward pass with no backward, the end is that of an earlier step.
    return time >= 0 ? std::optional(time) : std::nullopt;
  }

 private:
  c10::DeviceIndex device_;
  std::map<Event, Mark> marks_;
};

class Stubs final : public torch::profiler::impl::ProfilerStubs {
 public:
  using Point = torch::profiler::impl::ProfilerVoidEventStub;

  bool enabled() const override { return true; }

  void record(c10::DeviceIndex* device, Point* point, int64_t* host_time) const override {
    if (device != nullptr) *device = CurrentDevice();
    if (host_time != nullptr) *host_time = c10::getTime();
    *point = std::make_shared<Mark>(Stream::Current());
  }

  float elapsed(const Point* start, const Point* end) const override {
    const auto mark = [](const Point* point) { return static_cast<const Mark*>(point->get()); };
    return float(mark(start)->NanosecondsUntil(*mark(end))) / 1000;
  }

  void onEachDevice(std::function<void(int)> run) const override {
    for (c10::DeviceIndex device = 0; device < DeviceCount(); ++device) {
      const c10::DeviceGuard guard(c10::Device(kTenon, device));
      run(device);
    }
  }

  void synchronize() const override { SynchronizeDevice(-1); }

  // These are for a vendor's own profiler, which the driver ABI does not reach.
  void mark(const char* /*name*/) const override {}
  void rangePush(const char* /*name*/) const override {}
  void rangePop() const override {}
};

}  // namespace

void RegisterTimers() {
  c10d::TimerRegistry()->Register(
      kTenon, [](c10::Device device) { return std::make_unique<DdpTimer>(device); });
  torch::profiler::impl::registerPrivateUse1Methods(new Stubs);
}

}  // namespace tenon
