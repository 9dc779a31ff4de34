#include "device/registration.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "device/core_services.h"
#include "device/generator.h"
#include "device/memory/allocator.h"
#include "device/memory/pinned_memory.h"
#include "device/memory/segments.h"
#include "device/memory/transfer.h"
#include "device/torch_compat.h"

namespace tenon {
namespace {

const Event& AsEvent(void* event) { return *static_cast<Event*>(event); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kTenon; }
  c10::DeviceIndex deviceCount() const noexcept override { return DeviceCount(); }
  c10::Device getDevice() const override { return {kTenon, CurrentDevice()}; }
  void setDevice(c10::Device device) const override { SetCurrentDevice(device.index()); }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): it throws only for an index that is left out here.
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.index() >= 0 && device.index() < DeviceCount()) SetCurrentDevice(device.index());
  }

  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override {
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    for (int code = 0; code < c10::NumScalarTypes; ++code) {
      // The others are quantized, or placeholders and packed formats that nothing converts.
      const auto dtype = static_cast<c10::ScalarType>(code);
      const bool usable = c10::isIntegralType(dtype, /*includeBool=*/true) ||
                          c10::isComplexType(dtype) ||
                          (c10::isFloatingType(dtype) && dtype != c10::kFloat4_e2m1fn_x2);
      if (usable) capability.capability_data.capability_bits |= uint64_t{1} << code;
    }
    return capability;
  }

  c10::Stream getStream(c10::Device device) const override {
    return Stream::Current(device.index());
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return Stream::Default(device.index());
  }

  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return Stream::FromPool(device.index(), priority);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    return Stream::FromPool(device.index(), high_priority ? std::numeric_limits<int>::min() : 0);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const Stream previous = Stream::Current(stream.device_index());
    Stream(stream).MakeCurrent();
    return previous;
  }

  void* getStreamNativeHandle(c10::Stream stream) const override {
    return reinterpret_cast<void*>(Stream(stream).native_handle());
  }

  bool queryStream(const c10::Stream& stream) const override { return Stream(stream).Query(); }
  void synchronizeStream(const c10::Stream& stream) const override { Stream(stream).Synchronize(); }
  void synchronizeDevice(c10::DeviceIndex device) const override { SynchronizeDevice(device); }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    RecordStream(data, Stream(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag flag) const override {
    if (*event == nullptr) {
      *event = new Event(AsksForTiming(flag) ? Event::Timing::kOn : Event::Timing::kOff);
    }
    static_cast<Event*>(*event)->Record(Stream(stream));
  }

  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) AsEvent(event).Block(Stream(stream));
  }

  void waitStream(const c10::Stream& waiter,
                  const c10::Stream& source) const TENON_OVERRIDE_IF_DECLARED {
    Event event;
    event.Record(Stream(source));
    event.Block(Stream(waiter));
  }

  bool queryEvent(void* event) const override { return event == nullptr || AsEvent(event).Query(); }

  void synchronizeEvent(void* event) const override {
    if (event != nullptr) AsEvent(event).Synchronize();
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    TORCH_CHECK_VALUE(start && end, "elapsed_time needs both events to be recorded.");
    return AsEvent(start).MillisecondsUntil(AsEvent(end));
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return DeviceCount() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return device < DeviceCount(); }
  c10::DeviceIndex deviceCount() const override { return DeviceCount(); }
  c10::DeviceIndex getCurrentDevice() const override { return CurrentDevice(); }
  void setCurrentDevice(c10::DeviceIndex device) const override { SetCurrentDevice(device); }

  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    const c10::DeviceIndex previous = CurrentDevice();
    SetCurrentDevice(device);
    return previous;
  }

  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return DefaultGenerator(device);
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return NewGenerator(device);
  }

  c10::Device getDeviceFromPtr(void* data) const override { return DeviceOfPointer(data); }
  bool isPinnedPtr(const void* data) const override { return IsPinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return PinnedAllocator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    ResizeStorage(storage, bytes);
  }
};

}  // namespace

void RegisterDevice(const std::string& driver_path, const std::string& refusal) {
  c10::register_privateuse1_backend("tenon");
  if (refusal.empty()) {
    LoadDriver(driver_path, CoreServices());
  } else {
    RefuseDriver(refusal);
  }
  c10::impl::registerDeviceGuard(kTenon, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kTenon, DeviceAllocator());
  PinnedAllocator();
}

void ResizeStorage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const Stream stream = Stream::Current(storage.device().index());
  c10::DataPtr fresh = Allocate(bytes, stream);
  const size_t kept = storage.data() != nullptr ? std::min(bytes, storage.nbytes()) : 0;
  if (kept != 0) {
    CopyBytes({stream.device(), fresh.get()}, {stream.device(), const_cast<void*>(storage.data())},
              kept, stream, "resize_");
    RecordStream(storage.data_ptr(), stream);
  }
  storage.set_data_ptr(std::move(fresh));
  storage.set_nbytes(bytes);
}

}  // namespace tenon
