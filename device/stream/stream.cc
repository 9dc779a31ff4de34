#include "device/stream/stream.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <vector>

#include "device/driver/current_device.h"
#include "device/driver/errors.h"
#include "device/driver/interrupt.h"
#include "device/driver/visible_devices.h"
#include "device/stream/background_work.h"
#include "device/stream/driver_wait.h"
#include "device/stream/event.h"
#include "device/stream/spoiled_work.h"
#include "device/stream/stream_table.h"

namespace tenon {
namespace {

thread_local std::array<int16_t, kMaxDevices> current_slots{};

std::vector<Stream> StreamsInUse(c10::DeviceIndex device) {
  std::vector<Stream> streams;
  const StreamTable& table = TableOf(device);
  for (int slot = 0, end = table.end; slot < end; ++slot) {
    if (table.slots[slot].handle == nullptr) continue;
    streams.emplace_back(c10::Stream(c10::Stream::UNSAFE, {kTenon, device}, slot));
  }
  return streams;
}

}  // namespace

Stream::Stream(c10::Stream stream) : device_(-1), slot_(static_cast<int16_t>(stream.id())) {
  TORCH_CHECK(stream.device_type() == kTenon, "Expected a ", kTenon, " stream, but got ", stream);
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
  History& history = this->history();
  Slot& slot = TableOf(device_).slots[slot_];
  // Its holder may queue work at any time, so this change never ends.
  if (!slot.lent.exchange(true)) history.BeginChange();
  return slot.native;
}

TenonStream* Stream::handle() const {
  const Driver& driver = UseDriver();
  StreamTable& table = TableOf(device_);
  Slot& slot = table.slots[slot_];
  if (TenonStream* handle = slot.handle.load(std::memory_order_acquire)) return handle;
  const std::scoped_lock lock(table.mutex);
  if (slot.handle == nullptr) {
    TenonStream* handle = nullptr;
    Check(driver.runtime.stream_create(driver.context, DriverIndex(device_), priority(), &handle,
                                       &slot.native),
          "Creating a stream");
    slot.history = History::Create(handle);
    slot.handle = handle;
  }
  return slot.handle;
}

History& Stream::history() const {
  handle();
  return *TableOf(device_).slots[slot_].history;
}

void Stream::MakeCurrent() const { current_slots[device_] = slot_; }

bool Stream::Query() const {
  History& history = this->history();
  if (history.idle) return true;
  std::unique_lock lock(HistoryMutex());
  const Coverage coverage = history.Snapshot();
  lock.unlock();
  return PollStream(coverage, handle());
}

void Stream::Drain() const {
  if (Query()) return;
  // Waiting for the stream itself would also wait for what other threads queue meanwhile.
  Event end;
  end.Record(*this);
  end.Drain();
}

void Stream::ThrowIfSpoiled(Caller caller, Wait wait) const {
  if (!CallerMayBeOwed()) return;
  History& history = this->history();
  const std::scoped_lock lock(HistoryMutex());
  if (const auto failure = TakeFailure(history.Snapshot(), caller, wait)) {
    std::rethrow_exception(failure);
  }
}

void Stream::Synchronize(Wait wait) const {
  if (history().idle && !CallerMayBeOwed()) return;
  const Caller caller = Caller::Current();
  Drain();
  ThrowIfSpoiled(caller, wait);
}

bool Stream::IsSoundFor(const void* communicator, Caller caller) const {
  History& history = this->history();
  if (history.idle && failures_found == 0) return true;
  std::unique_lock lock(HistoryMutex());
  const Coverage coverage = history.Snapshot();
  if (std::ranges::any_of(coverage, [&](auto& each) { return each.MayFail(communicator); })) {
    lock.unlock();
    if (!PollStream(coverage, handle())) return false;
    lock.lock();
  }
  return !FindFailure(coverage, caller);
}

bool Stream::NoteUse(Tick filled) const {
  const History& history = this->history();
  const std::scoped_lock lock(HistoryMutex());
  return AdoptFailures(history, filled);
}

uint32_t Stream::failures() const {
  const History& history = this->history();
  const std::scoped_lock lock(HistoryMutex());
  return history.failures;
}

void Stream::WaitFor(Stream other) const {
  if (other == *this) return;
  Event event;
  event.Record(other);
  event.Block(*this);
}

Launch::Launch(Stream stream, const char* label, uint64_t flags, const void* communicator)
    : launch_{sizeof(TenonLaunch), DriverIndex(stream.device_index()), stream.handle(), label,
              flags},
      history_(stream.history()),
      communicator_(communicator) {
  BeginWait();  // The driver's call may block.
  history_.BeginChange();
}

Launch::~Launch() { history_.EndLaunch(communicator_); }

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

int StreamLease::Available(c10::DeviceIndex device) {
  StreamTable& table = TableOf(ResolveDevice(device));
  const std::scoped_lock lock(table.mutex);
  return kSlots - table.end + static_cast<int>(table.returned.size());
}

void DrainDevice(c10::DeviceIndex device) {
  device = ResolveDevice(device);
  UseDriver();
  AwaitAnnouncedWork(device);
  for (const Stream stream : StreamsInUse(device)) stream.Drain();
}

void SynchronizeDevice(c10::DeviceIndex device) {
  const Caller caller = Caller::Current();
  device = ResolveDevice(device);
  DrainDevice(device);
  if (!CallerMayBeOwed()) return;
  const std::vector<Stream> streams = StreamsInUse(device);
  const std::scoped_lock lock(HistoryMutex());
  Coverage all;
  for (const Stream stream : streams)
    all.push_back(TableOf(device).slots[stream.id()].history->own);
  if (const auto failure = TakeFailure(all, caller, Wait::kExplicit)) {
    std::rethrow_exception(failure);
  }
}

}  // namespace tenon
