// Streams, with CUDA's rules.
//
// A Stream is a value that names a slot in a per-device table. The driver's stream behind a slot is
// made on first use and lives as long as the process. Pool streams are handed out round-robin, so
// two that were asked for apart may be the same; work that must progress alone leases its own.
// Each thread has a current stream for each device, at first the default one.
#ifndef TENON_DEVICE_STREAM_STREAM_H_
#define TENON_DEVICE_STREAM_STREAM_H_

#include <c10/core/Stream.h>

#include <cstdint>

#include "device/driver/loader.h"

namespace tenon {

class Stream {
 public:
  // Throws unless it is a tenon stream that exists.
  explicit Stream(c10::Stream stream);

  // A negative device means the current one.
  static Stream Current(c10::DeviceIndex device = -1);
  static Stream Default(c10::DeviceIndex device = -1);
  // Lower numbers run first. One outside the device's range is clamped.
  static Stream FromPool(c10::DeviceIndex device, int priority);

  operator c10::Stream() const { return c10::Stream(c10::Stream::UNSAFE, device(), slot_); }
  bool operator==(const Stream&) const = default;

  c10::Device device() const { return {kTenon, device_}; }
  c10::DeviceIndex device_index() const { return device_; }
  c10::StreamId id() const { return slot_; }
  int priority() const;
  uintptr_t native_handle() const;
  TenonStream* handle() const;
  TenonLaunch Launch(const char* label) const;

  // Makes it this thread's current stream on its device.
  void MakeCurrent() const;
  // These two throw a failure of the work that they cover.
  bool Query() const;
  void Synchronize() const;
  // How many they have thrown. A failure is reported once, so only this tells the other threads.
  uint32_t failures() const;
  // Later work on this stream waits for what `other` has queued so far. The host does not wait.
  void WaitFor(Stream other) const;

 private:
  friend class StreamLease;
  friend void SynchronizeDevice(c10::DeviceIndex device);
  Stream(c10::DeviceIndex device, int16_t slot) : device_(device), slot_(slot) {}

  c10::DeviceIndex device_;
  int16_t slot_;
};

// A stream that nothing else is given while the lease lasts. Work left on it stays queued.
class StreamLease {
 public:
  explicit StreamLease(c10::DeviceIndex device);
  StreamLease(const StreamLease&) = delete;
  StreamLease& operator=(const StreamLease&) = delete;
  ~StreamLease();

  Stream stream() const { return stream_; }

 private:
  Stream stream_;
};

// Waits for every stream of the device.
void SynchronizeDevice(c10::DeviceIndex device);

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_STREAM_H_
