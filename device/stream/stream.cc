#include "device/stream/stream.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "device/driver/current_device.h"
#include "device/driver/errors.h"
#include "device/driver/interrupt.h"
#include "device/stream/background_work.h"
#include "device/stream/event.h"
#include "device/stream/late_failures.h"
#include "device/stream/stream_table.h"

namespace tenon {
namespace {

thread_local std::array<int16_t, kMaxDevices> current_slots{};

bool Finished(TenonStatus status, const char* doing, Slot* waited) {
  if (status != TENON_OK && status != TENON_PENDING && status != TENON_INTERRUPTED) {
    ++waited->failures;
  }
  return WaitFinished(status, doing);
}

}  // namespace

Stream::Stream(c10::Stream stream) : device_(-1), slot_(static_cast<int16_t>(stream.id())) {
  TORCH_CHECK(stream.device_type() == kTenon, "Expected a tenon stream, but got ", stream);
  device_ = ResolveDevice(stream.device_index());
  TORCH_CHECK(stream.id() >= 0 && stream.id() < TableOf(device_).end, "There is no ", stream);
}

Stream Stream::Current(c10::DeviceIndex device) {
  device = ResolveDevice(device);
  return {device, current_slots[device]};
}

Stream Stream::Default(c10::DeviceIndex device) { return {ResolveDevice(device), 0}; }

Stream Stream::FromPool(c10::DeviceIndex device, int priority) {
  device = ResolveDevice(device);
  const int highest = std::clamp(UseDriver().devices[device].highest_priority, 1 - kPriorities, 0);
  const int pool = -std::clamp(priority, highest, 0);
  const uint32_t turn = TableOf(device).turn[pool]++;
  return {device, static_cast<int16_t>(1 + pool * kPoolSize + turn % kPoolSize)};
}

int Stream::priority() const {
  return slot_ == 0 || slot_ >= kFirstLeased ? 0 : -((slot_ - 1) / kPoolSize);
}

uintptr_t Stream::native_handle() const {
  handle();
  return TableOf(device_).slots[slot_].native;
}

TenonStream* Stream::handle() const {
  const Driver& driver = UseDriver();
  StreamTable& table = TableOf(device_);
  Slot& slot = table.slots[slot_];
  if (TenonStream* handle = slot.handle.load(std::memory_order_acquire)) return handle;
  const std::scoped_lock lock(table.mutex);
  if (slot.handle == nullptr) {
    TenonStream* handle = nullptr;
    Check(driver.runtime.stream_create(driver.context, device_, priority(), &handle, &slot.native),
          "Creating a stream");
    slot.handle = handle;
  }
  return slot.handle;
}

TenonLaunch Stream::Launch(const char* label) const {
  return {.size = sizeof(TenonLaunch), .device = device_, .stream = handle(), .label = label};
}

void Stream::MakeCurrent() const { current_slots[device_] = slot_; }

bool Stream::Query() const {
  const Driver& driver = UseDriver();
  return Finished(driver.runtime.stream_wait(driver.context, handle(), 0), "Querying a stream",
                  &TableOf(device_).slots[slot_]);
}

void Stream::Synchronize() const {
  const Driver& driver = UseDriver();
  const char* doing = "Waiting for a stream";
  Slot* slot = &TableOf(device_).slots[slot_];
  const int64_t slice = kWaitSlice.count();
  if (Finished(driver.runtime.stream_wait(driver.context, handle(), slice), doing, slot)) return;
  // Asking the stream again would also wait for what other threads queue meanwhile, without end.
  Event end;
  end.Record(*this);
  while (!Finished(driver.runtime.event_wait(driver.context, end.handle_, slice), doing, slot)) {
    ThrowIfInterrupted();
  }
}

uint32_t Stream::failures() const { return TableOf(device_).slots[slot_].failures; }

void Stream::WaitFor(Stream other) const {
  if (other == *this) return;
  Event event;
  event.Record(other);
  event.Block(*this);
}

StreamLease::StreamLease(c10::DeviceIndex device) : stream_(Stream::Default(device)) {
  StreamTable& table = TableOf(stream_.device_);
  const std::scoped_lock lock(table.mutex);
  // The oldest is the likeliest to have drained.
  if (!table.returned.empty()) {
    stream_.slot_ = table.returned.front();
    table.returned.pop_front();
    return;
  }
  TORCH_CHECK(table.end < kSlots, stream_.device(), " has all its ", kSlots,
              " streams in use. Destroy the process groups that are no longer needed.");
  stream_.slot_ = static_cast<int16_t>(table.end++);
}

StreamLease::~StreamLease() {
  if (InBadFork()) return;
  StreamTable& table = TableOf(stream_.device_);
  const std::scoped_lock lock(table.mutex);
  table.returned.push_back(stream_.slot_);
}

void SynchronizeDevice(c10::DeviceIndex device) {
  device = ResolveDevice(device);
  UseDriver();
  AwaitAnnouncedWork(device);
  const StreamTable& table = TableOf(device);
  for (int slot = 0, end = table.end; slot < end; ++slot) {
    if (table.slots[slot].handle != nullptr) Stream(device, slot).Synchronize();
  }
}

}  // namespace tenon
